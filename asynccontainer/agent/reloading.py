"""SIGHUP: take up the config file's quotas anew."""

import asyncio
import logging
from collections.abc import Callable

from asynccontainer.errors import SettingsError
from asynccontainer.settings import Settings
from asynccontainer.settings.quotas import Quotas
from asynccontainer.userns.members import as_member

_log = logging.getLogger(__name__)


async def reload_when(
    asked: asyncio.Event, settings: Settings, use: Callable[[Quotas], None]
) -> None:
    path, running = settings.explicit.get("config"), settings.explicit.items()
    while True:
        await asked.wait()
        asked.clear()
        if path is None:
            _log.warning("nothing to reload, since the agent was started without --config")
            continue
        try:
            # Accounts may be on a slow directory server, and this thread delays no exit.
            fresh = await as_member(None, lambda: Settings.parse({"config": path}))
        except SettingsError as error:
            _log.warning("not reloaded, and nothing has changed: %s", str(error).replace("\n", " "))
            continue
        use(fresh._quotas)
        changed = sorted({name for name, _ in fresh.explicit.items() ^ running})
        note = f"; restart the agent for the change to {', '.join(changed)}" if changed else ""
        _log.warning("reloaded the quotas of %s%s", path, note)
