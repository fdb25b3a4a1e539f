"""A claim file beside each socket of a job's agent, which keeps other jobs and engines away."""

import json
import os
from contextlib import closing, suppress
from typing import NamedTuple

from asynccontainer.errors import SettingsError, write_failure
from asynccontainer.integrations.slurm.step import Step
from asynccontainer.linux.process import Identity, is_alive
from asynccontainer.protocol import sockets
from asynccontainer.settings.batch import CLAIM_SUFFIX


class StepClaim(NamedTuple):
    """The record of which step an agent belongs to."""

    step: Step
    pid: int
    # The agent's cgroups, in every hierarchy.
    cgroups: list[str]

    @property
    def is_live(self) -> bool:
        """Whether the step still runs."""
        return self.step.process is not None and is_alive(self.step.process)


def read(path: str) -> StepClaim | None:
    """The claim in a file, or None if that is missing or damaged."""
    with suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
        (job, restarts, step, gpus, process), pid, cgroups = json.load(file)
        return StepClaim(
            Step(job, restarts, step, gpus, process and Identity(*process)), pid, cgroups
        )
    return None


def write(path: str, claim: StepClaim) -> None:
    """Replace a claim file in one step."""
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(draft, "x") as file:
            json.dump(claim, file)
        os.replace(draft, path)
    except OSError as error:
        raise write_failure(f"write {path}", error) from None


def check_agent(socket: str, pid: int, step: Step) -> None:
    """Refuse the agent with that pid, which listens at `socket`, unless it is of the step's job."""
    claim = read(socket + CLAIM_SUFFIX)
    if claim and claim.pid != pid:
        claim = None
    if not claim or claim.step.run != step.run:
        whose = f"belongs to Slurm job {claim.step.job}" if claim else "runs outside Slurm"
        raise SettingsError(
            f"the agent at {socket} {whose}, so job {step.job} cannot use it; "
            "leave out --state-dir and --socket, or give each job its own"
        )


def check_directory(state_dir: str, socket: str, step: Step | None) -> None:
    """Refuse a state directory that an engine of that step, or of none, may not take."""
    claim = read(socket + CLAIM_SUFFIX)
    if claim and claim.is_live and not (step and step.name == claim.step.name):
        raise SettingsError(
            f"{state_dir} is in use by step {claim.step.job}.{claim.step.step} of Slurm; "
            "leave out --state-dir, or give each step its own"
        )
    if step and (connection := sockets.connect(socket, blocking=False)):
        with closing(connection):
            check_agent(socket, sockets.peer(connection)[0], step)


def steps_directory(usual: str) -> str:
    """The directory of this user's steps on this node, beneath `usual`. It is made if need be."""
    steps = os.path.join(usual, "slurm")
    try:
        for directory in (usual, steps):
            os.makedirs(directory, 0o700, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"cannot make {steps}: {error.strerror}; give --state-dir") from None
    return steps
