"""A note beside each socket of a job's agent, which keeps other jobs and engines away."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from asynccontainer.client.state_directory import CLAIM_SUFFIX, StateDirectory
from asynccontainer.errors import SettingsError, write_failure
from asynccontainer.integrations.slurm.step import Step
from asynccontainer.linux.process import Identity, is_alive
from asynccontainer.protocol import sockets


class Claim(NamedTuple):
    step: Step
    pid: int
    # The agent's cgroups, in every hierarchy.
    cgroups: list[str]

    @property
    def is_live(self) -> bool:
        return self.step.keeper is not None and is_alive(self.step.keeper)


def read(path: str) -> Claim | None:
    with suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
        (job, restarts, step, gpus, keeper), pid, cgroups = json.load(file)
        return Claim(Step(job, restarts, step, gpus, keeper and Identity(*keeper)), pid, cgroups)
    return None


def write(path: str, claim: Claim) -> None:
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(draft, "x") as file:
            json.dump(claim, file)
        os.replace(draft, path)
    except OSError as error:
        raise write_failure(f"write {path}", error) from None


def check_agent(connection: sockets.Connection, path: str, step: Step) -> None:
    """Close a connection to any agent but one of this job's."""
    claim = read(path + CLAIM_SUFFIX)
    if claim and claim.pid != sockets.peer(connection)[0]:
        claim = None
    if not claim or claim.step.run != step.run:
        connection.close()
        whose = f"belongs to Slurm job {claim.step.job}" if claim else "runs outside Slurm"
        raise SettingsError(
            f"the agent at {path} {whose}, so job {step.job} cannot use it; "
            "leave out --state-dir and --socket, or give each job its own"
        )


def check_directory(state: StateDirectory, step: Step | None) -> None:
    """Whether an engine of that step, or of none, may take it. The caller holds the gate."""
    claim = read(state.socket + CLAIM_SUFFIX)
    if claim and claim.is_live and not (step and step.name == claim.step.name):
        raise SettingsError(
            f"{state.path} is in use by step {claim.step.job}.{claim.step.step} of Slurm; "
            "leave out --state-dir, or give each step its own"
        )
    if step and (connection := sockets.connect(state.socket, blocking=False)):
        check_agent(connection, state.socket, step)
        connection.close()
