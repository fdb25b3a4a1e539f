"""What the isolators can hand out."""

import tempfile
from pathlib import Path
from typing import Any

from asynccontainer.isolators import Host, Isolator
from asynccontainer.isolators.catalog import load_isolators
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.scheduler.accounting import Accounts
from asynccontainer.settings import Settings
from asynccontainer.tasks import open_tasks


async def resources(hooks: HookRunner) -> dict[str, Any]:
    """What the isolators can hand out, by name."""
    found: dict[str, Any] = {"gpus": []}
    for offered in (await hooks.run(Isolator.resources)).values():
        found |= offered
    return found


async def survey(settings: Settings) -> dict[str, Any]:
    """The resources of an engine with these settings. Its state directory is not touched."""

    async def do_nothing(*_arguments: object) -> None:
        pass

    async with open_tasks() as tasks:
        with tempfile.TemporaryDirectory(prefix="asynccontainer-") as scratch:

            def make_host(name: str) -> Host:
                return Host(
                    settings=settings,
                    engine_id="survey",
                    folder=Path(scratch, name.replace("/", "-")),
                    state={},
                    checkpoint=do_nothing,
                    wake=lambda: None,
                    start_soon=tasks.start_soon,
                    detach=do_nothing,
                    quota=Accounts(settings._quotas).quota,
                )

            hooks = HookRunner(load_isolators(settings.isolation, make_host), tasks)
            try:
                return await resources(hooks)
            finally:
                await hooks.survey(Isolator.close)
