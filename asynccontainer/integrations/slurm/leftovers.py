"""What ended steps have left. Slurm kills a step's agent, so the user's next one tidies up."""

import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
import anyio.to_thread

from asynccontainer.auth.userns import remove_any_tree
from asynccontainer.client import state_directory
from asynccontainer.client.state_directory import CLAIM_SUFFIX, StateDirectory
from asynccontainer.engine.engine import open_engine
from asynccontainer.errors import Error, SettingsError
from asynccontainer.integrations.slurm import claims
from asynccontainer.integrations.slurm.claims import Claim
from asynccontainer.integrations.slurm.step import Step
from asynccontainer.linux.cgroups import find_hierarchies
from asynccontainer.settings import Settings
from asynccontainer.settings.places import slurm_home
from asynccontainer.settings.saved import Resolved, Saved

_PATIENCE_SECONDS = 20
_ABANDONED_SECONDS = 3600
_STEP_NAME = re.compile(r"[0-9]+-[0-9]+\.[\w-]+")
# What an engine needs in order to find all that its predecessor made.
_KEPT_SETTINGS = ("isolation", "lease_dir")

_log = logging.getLogger(__name__)


def register(step: Step, sockets: Iterable[str]) -> None:
    claim = Claim(step, os.getpid(), [each.own for each in find_hierarchies() if each.own])
    for path in sockets:
        claims.write(path + CLAIM_SUFFIX, claim)
    with suppress(Error, OSError):  # With a --state-dir, there may be no other place to write.
        claims.write(os.path.join(slurm_home(), step.name + CLAIM_SUFFIX), claim)


async def sweep(ours: Step) -> None:
    notes: list[Path] = []
    with suppress(Error, OSError):
        notes = await anyio.to_thread.run_sync(_notes)
        await anyio.to_thread.run_sync(_remove_false_starts, ours)
    for note in notes:
        claim = claims.read(str(note))
        if claim and claim.step.keeper and not claim.is_live and claim.step.name != ours.name:
            try:
                with anyio.move_on_after(_PATIENCE_SECONDS):
                    await _clear(note, claim, ours)
            except (Error, OSError) as error:
                _log.warning("cannot tidy up after Slurm job %s: %s", claim.step.job, error)


def _notes() -> list[Path]:
    return list(Path(slurm_home()).glob(f"*{CLAIM_SUFFIX}"))


def _remove_false_starts(ours: Step) -> None:
    """An agent that refused its settings, or was killed as it started, has left no note."""
    for folder in Path(slurm_home()).iterdir():
        if folder.name == ours.name or os.path.exists(f"{folder}{CLAIM_SUFFIX}"):
            continue
        if folder.is_symlink() or not _STEP_NAME.fullmatch(folder.name):
            continue
        state = StateDirectory(str(folder))
        with suppress(OSError), open(state.gate, "rb") as gate:
            is_old = time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
            if is_old and state_directory.try_lock(gate.fileno()) and not _has_engine(state):
                remove_any_tree(folder)


def _has_engine(state: StateDirectory) -> bool:
    """One that could not write its note runs all the same."""
    with suppress(FileNotFoundError), open(state.lock, "rb") as lock:
        return not state_directory.try_lock(lock.fileno())
    return False


async def _clear(note: Path, claim: Claim, ours: Step) -> None:
    state = StateDirectory(str(note.with_suffix("")))
    with suppress(FileNotFoundError), open(note, "rb") as turn:  # noqa: ASYNC230
        if not state_directory.try_lock(turn.fileno()):  # Another job is at it.
            return
        if os.path.exists(state.lock):
            with open(state.lock, "rb") as lock:  # noqa: ASYNC230
                if not state_directory.try_lock(lock.fileno()):  # Its agent is on its way out.
                    return
                await _recover(state)
        await anyio.to_thread.run_sync(remove_any_tree, state.path)
        if _remove_cgroups(claim, keep_job=claim.step.job == ours.job):
            os.unlink(note)


async def _recover(state: StateDirectory) -> None:
    """An engine's start removes the cgroups, leases and links of containers that have died."""
    try:
        values = Resolved({"state_dir": state.path}).values
    except SettingsError:  # The job's config file may have gone with the job.
        values = dict(Saved.load(state.path).flags)
    saved = {key: text for key, text in values.items() if key in _KEPT_SETTINGS}
    settings = replace(Settings.parse(saved | {"state_dir": state.path}), gpu_count=0)
    async with open_engine(settings) as engine:
        await engine.idle()


def _remove_cgroups(claim: Claim, *, keep_job: bool) -> bool:
    """Slurm tries only once, and fails while a container's cgroup or the agent is still inside."""
    is_done = True
    for own in claim.cgroups:
        above, job, beneath = own.rpartition(f"/job_{claim.step.job}/")
        if job and os.access(above + job, os.W_OK):
            step = above + job + beneath.partition("/")[0]
            folders = [folder for folder, _, _ in os.walk(step, topdown=False)]
            # A requeued job has the same cgroups, and may be about to enter an empty one.
            if any(map(_has_processes, folders)):
                is_done = False
                continue
            for folder in folders if keep_job else [*folders, above + job]:
                with suppress(OSError):  # The kernel keeps any that is in use.
                    os.rmdir(folder)
            is_done &= not os.path.exists(step)
    return is_done


def _has_processes(cgroup: str) -> bool:
    with suppress(OSError):
        return bool(Path(cgroup, "cgroup.procs").read_bytes())
    return False


async def discard(step: Step, state: StateDirectory) -> None:
    """For an agent that has outlived its step. A directory that the user chose stays."""
    with suppress(Error, OSError):
        if state.path == os.path.join(slurm_home(), step.name):
            await anyio.to_thread.run_sync(remove_any_tree, state.path)
