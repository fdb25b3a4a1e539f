"""What ended steps have left. Slurm kills a step's agent, so the user's next one cleans up."""

import logging
import os
import re
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anyio
import anyio.to_thread

from asynccontainer.auth.userns import remove_any_tree
from asynccontainer.client import state_directory
from asynccontainer.client.state_directory import StateDirectory
from asynccontainer.engine.engine import open_engine
from asynccontainer.errors import Error, SettingsError
from asynccontainer.integrations.slurm import claims
from asynccontainer.integrations.slurm.claims import StepClaim
from asynccontainer.integrations.slurm.step import Step
from asynccontainer.linux.cgroups import find_hierarchies
from asynccontainer.linux.process import is_alive
from asynccontainer.settings import Settings
from asynccontainer.settings.batch import CLAIM_SUFFIX
from asynccontainer.settings.places import usual_state_dir
from asynccontainer.settings.saved import ResolvedSettings, Saved

_CLEAN_UP_SECONDS = 20
_ABANDONED_SECONDS = 3600
_STEP_NAME = re.compile(r"[0-9]+-[0-9]+\.[\w-]+")
# What an engine needs in order to find all that its predecessor made.
_KEPT_SETTINGS = ("isolation", "lease_dir")

_log = logging.getLogger(__name__)


def register(step: Step, sockets: Iterable[str]) -> None:
    """Write this agent's claim beside its sockets, and where later steps look for leftovers."""
    claim = StepClaim(step, os.getpid(), [each.own for each in find_hierarchies() if each.own])
    for path in sockets:
        claims.write(path + CLAIM_SUFFIX, claim)
    with suppress(Error, OSError):  # With a --state-dir, there may be no other place to write.
        claims.write(os.path.join(_steps_directory(), step.name + CLAIM_SUFFIX), claim)


@asynccontextmanager
async def cleaning_up(step: Step, state_dir: str) -> AsyncIterator[None]:
    """Sweep, and afterwards remove the default state directory if the step has ended."""
    await sweep(step)
    yield
    if step.process and not is_alive(step.process):
        with suppress(Error, OSError):
            if state_dir == os.path.join(_steps_directory(), step.name):
                await anyio.to_thread.run_sync(remove_any_tree, state_dir)


async def sweep(ours: Step) -> None:
    """Remove the state directories, cgroups and leases of this user's ended steps."""
    claim_files: list[Path] = []
    with suppress(Error, OSError):
        claim_files = await anyio.to_thread.run_sync(_claim_files)
        await anyio.to_thread.run_sync(_remove_false_starts, ours)
    for claim_file in claim_files:
        claim = claims.read(str(claim_file))
        if claim and claim.step.process and not claim.is_live and claim.step.name != ours.name:
            try:
                with anyio.move_on_after(_CLEAN_UP_SECONDS):
                    await _clear(claim_file, claim, ours)
            except (Error, OSError) as error:
                _log.warning("cannot clean up after Slurm job %s: %s", claim.step.job, error)


def _claim_files() -> list[Path]:
    return list(Path(_steps_directory()).glob(f"*{CLAIM_SUFFIX}"))


def _remove_false_starts(ours: Step) -> None:
    """An agent that refused its settings, or was killed as it started, has left no claim."""
    for directory in Path(_steps_directory()).iterdir():
        if directory.name == ours.name or os.path.exists(f"{directory}{CLAIM_SUFFIX}"):
            continue
        if directory.is_symlink() or not _STEP_NAME.fullmatch(directory.name):
            continue
        state = StateDirectory(str(directory))
        with suppress(OSError), open(state.gate, "rb") as gate:
            is_old = time.time() - directory.stat().st_mtime > _ABANDONED_SECONDS
            if is_old and state_directory.try_lock(gate.fileno()) and not _has_engine(state):
                remove_any_tree(directory)


def _has_engine(state: StateDirectory) -> bool:
    """An engine that could not write its claim runs all the same."""
    with suppress(FileNotFoundError), open(state.lock, "rb") as lock:
        return not state_directory.try_lock(lock.fileno())
    return False


async def _clear(claim_file: Path, claim: StepClaim, ours: Step) -> None:
    state = StateDirectory(str(claim_file.with_suffix("")))
    with suppress(FileNotFoundError), open(claim_file, "rb") as held:  # noqa: ASYNC230
        if not state_directory.try_lock(held.fileno()):  # Another job is cleaning it up.
            return
        if os.path.exists(state.lock):
            with open(state.lock, "rb") as lock:  # noqa: ASYNC230
                if not state_directory.try_lock(lock.fileno()):  # Its agent is on its way out.
                    return
                await _recover(state)
        await anyio.to_thread.run_sync(remove_any_tree, state.path)
        if _remove_cgroups(claim, keep_job=claim.step.job == ours.job):
            os.unlink(claim_file)


async def _recover(state: StateDirectory) -> None:
    """An engine's start removes the cgroups, leases and links of containers that have died."""
    try:
        values = ResolvedSettings({"state_dir": state.path}).values
    except SettingsError:  # The job's config file may have gone with the job.
        values = dict(Saved.load(state.path).flags)
    saved = {key: text for key, text in values.items() if key in _KEPT_SETTINGS}
    settings = replace(Settings.parse(saved | {"state_dir": state.path}), gpu_count=0)
    async with open_engine(settings) as engine:
        await engine.idle()


def _remove_cgroups(claim: StepClaim, *, keep_job: bool) -> bool:
    """Slurm's one attempt fails while a container's cgroup or the agent is still inside."""
    is_done = True
    for own in claim.cgroups:
        above, job, beneath = own.rpartition(f"/job_{claim.step.job}/")
        if job and os.access(above + job, os.W_OK):
            step = above + job + beneath.partition("/")[0]
            directories = [directory for directory, _, _ in os.walk(step, topdown=False)]
            # A requeued job has the same cgroups, and may be about to enter an empty one.
            if any(map(_has_processes, directories)):
                is_done = False
                continue
            for directory in directories if keep_job else [*directories, above + job]:
                with suppress(OSError):  # The kernel keeps any that is in use.
                    os.rmdir(directory)
            is_done &= not os.path.exists(step)
    return is_done


def _has_processes(cgroup: str) -> bool:
    with suppress(OSError):
        return bool(Path(cgroup, "cgroup.procs").read_bytes())
    return False


def _steps_directory() -> str:
    return claims.steps_directory(usual_state_dir())
