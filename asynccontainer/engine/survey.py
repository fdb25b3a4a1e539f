"""What the isolators can hand out."""

import tempfile
from pathlib import Path
from typing import Any

from asynccontainer.isolators import Host
from asynccontainer.isolators.catalog import load_isolators
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.settings import Settings
from asynccontainer.tasks import Tasks


async def resources(hooks: HookRunner) -> dict[str, Any]:
    found: dict[str, Any] = {"gpus": []}
    for offered in (await hooks.phase("resources")).values():
        found |= offered
    return found


async def survey(settings: Settings) -> dict[str, Any]:
    """The resources of an engine with these settings. Its state directory is not touched."""

    async def keep_nothing() -> None:
        pass

    tasks = Tasks()
    with tempfile.TemporaryDirectory(prefix="asynccontainer-") as scratch:

        def make_host(name: str) -> Host:
            return Host(
                _settings=settings,
                engine_id="survey",
                folder=Path(scratch, name.replace("/", "-")),
                state={},
                checkpoint=keep_nothing,
                wake=lambda: None,
                start_soon=tasks.start_soon,
            )

        hooks = HookRunner(load_isolators(settings.isolation, make_host), tasks)
        try:
            return await resources(hooks)
        finally:
            await hooks.survey("close")
            await tasks.close()
