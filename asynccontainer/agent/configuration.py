"""A running engine's settings: which it gets, which it saves for the next one, and SIGHUP."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress

from asynccontainer.engine.engine import Engine
from asynccontainer.errors import Error, SettingsError
from asynccontainer.settings import sources
from asynccontainer.settings.quotas import Quotas
from asynccontainer.settings.saved import Leftover, Resolved, Saved
from asynccontainer.userns.members import as_member

# Long enough for the client that started the agent to connect.
_SHORT_LINGER_SECONDS = 1

_log = logging.getLogger(__name__)


class Configuration:
    """The settings of one engine, from those that it was given and those that are saved.

    A command's settings are saved. A program's never replace a saved one: its environment
    variables are saved where nothing is, and its keywords last only as long as its work.
    """

    def __init__(self, given: Mapping[str, str], *, embedded: bool, background: bool) -> None:
        self._given = dict(given)
        self._by_program = self._given.pop(sources.BY_PROGRAM, None) is not None or embedded
        if background:  # The client sends these with each of its pulls.
            self._given = {k: v for k, v in self._given.items() if k not in sources.PER_PULL}
        self._embedded, self._background = embedded, background
        self._resolved = resolved = Resolved(self._given)
        self.explained, self.naming_saved = resolved.explained, resolved.naming_saved
        with self.naming_saved():
            self.settings = resolved.settings(without=self._not_served(resolved))
        self._to_save: dict[str, str] | None = self._given
        self._own: dict[str, str] = {}
        if self._by_program:
            self._split_programs_settings()
        self._has_own = bool(self._own)
        self._leftover = left = resolved.leftover
        self._in_force = background and (self._has_own or bool(left and left.in_force))
        if left:
            self._own = left.passed_on(self._given) | self._own
        self._owns_work = left is not None
        self._has_warned = False

    def _not_served(self, resolved: Resolved) -> list[str]:
        """A program serves no group, and must not replace the group's socket with a private one."""
        if not self._embedded or "socket_group" not in resolved.values:
            return []
        return ["socket_group"] if "socket" in self._given else ["socket_group", "socket"]

    def _split_programs_settings(self) -> None:
        operators: set[str] = {"config"} if self._resolved.saved.configs else set()
        for layer in self._resolved.saved.beneath(self._given.get("config")).layers():
            operators.update(layer.values)
        variables = sources.stated({})
        config = self._given.get("config")
        if config and not operators.isdisjoint(sources.read_config(config)[0]):
            operators.add("config")
        self._to_save = {}
        for name, text in self._given.items():
            if name in ("state_dir", "socket", "socket_group"):
                continue
            if variables.get(name) == text and name not in (*operators, *sources.PER_PULL):
                self._to_save[name] = text
            else:
                self._own[name] = text

    def linger(self, usual: float) -> float | None:
        """For how long a background agent stays without work or clients. None is for good."""
        if self.settings.socket_group:
            return None  # Members cannot start another.
        is_borrowed = self._resolved.leftover and not self._in_force
        return min(usual, _SHORT_LINGER_SECONDS) if is_borrowed else usual

    @asynccontextmanager
    async def kept(self, engine: Engine) -> AsyncIterator[None]:
        """Keep in the state directory what the next agent needs, however this engine ends."""
        self._record(engine)
        following = None
        if self._own or self._to_save is not None:
            following = asyncio.create_task(self._follow(engine, await engine.last_event()))
        try:
            yield
        finally:
            if following:
                following.cancel()
            self._in_force = False
            self._record(engine)

    async def _follow(self, engine: Engine, after: int) -> None:
        with suppress(Error):  # The engine has been closed.
            async with aclosing(engine.events(after)) as events:
                async for _ in events:
                    self._record(engine)

    def _record(self, engine: Engine) -> None:
        state_dir = self._resolved.state_dir
        try:
            if self._to_save is not None:
                Saved.load(state_dir).updated(self._to_save).store(state_dir)
                self._to_save = None
            leftover = self._leftover_for(engine)
            if leftover != self._leftover:
                if leftover:
                    leftover.store(state_dir)
                else:
                    Leftover.remove(state_dir)
                self._leftover = leftover
        except (OSError, SettingsError) as error:
            # Refusing to start would keep the user from removing what fills the disk.
            if not self._has_warned:
                _log.warning("cannot save the settings yet, and will try again: %s", error)
            self._has_warned = True

    def _leftover_for(self, engine: Engine) -> Leftover | None:
        """Work that was here before the program goes on under the operator's settings alone."""
        if engine.is_idle():
            self._owns_work = self._has_own or self._in_force
            return None
        if not self._own or not (self._owns_work or self._in_force):
            return None
        return Leftover(self._own, self._in_force, engine.has_waiting_work())

    async def reload_when(self, asked: asyncio.Event, use: Callable[[Quotas], None]) -> None:
        """Take up the config file's quotas anew, each time that `asked` is set."""
        running = self.settings.explicit
        while True:
            await asked.wait()
            asked.clear()
            if "config" not in running:
                _log.warning("nothing to reload, since the agent was started without --config")
                continue
            try:
                # Accounts may be on a slow directory server, and this thread delays no exit.
                fresh = await as_member(None, lambda: Resolved(self._given).settings())
            except SettingsError as error:
                cause = str(error).replace("\n", " ")
                _log.warning("not reloaded, and nothing has changed: %s", cause)
                continue
            use(fresh._quotas)
            changed = sorted({name for name, _ in fresh.explicit.items() ^ running.items()})
            note = f"; restart the agent for the change to {', '.join(changed)}" if changed else ""
            path = fresh.explicit.get("config", running["config"])
            _log.warning("reloaded the quotas of %s%s", path, note)
