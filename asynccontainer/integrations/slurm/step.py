"""Finding the Slurm job step that this process is part of, from its environment and /proc."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from asynccontainer.errors import SettingsError
from asynccontainer.linux.process import Identity, identify, stat_fields

_TITLE = re.compile(rb"slurmstepd: \[([0-9]+)\.(\w+)")
_INTERACTIVE_STEP = "4294967290"
_SHARING = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")


class Step(NamedTuple):
    """A job step. `process` lasts as long as the step, if one can be seen. Claims store this."""

    job: str
    restarts: str
    step: str
    # Slurm's own numbers for the step's GPUs, which count the node's GRES.
    gpus: tuple[int, ...]
    process: Identity | None

    @property
    def run(self) -> str:
        """The job's id and its count of restarts, since a requeued job keeps its id."""
        return f"{self.job}-{self.restarts}"

    @property
    def name(self) -> str:
        """What tells this step from every other on the node."""
        return f"{self.run}.{self.step}"


def shares_gpus() -> bool:
    """Whether Slurm hands out this job's GPUs in parts, as shards or through MPS."""
    return any(map(os.environ.get, _SHARING))


def find_task(step: Step) -> int | None:
    """The pid of the process that Slurm started for the step, if it is still there."""
    with suppress(OSError, ValueError):
        task = int(os.environ.get("SLURM_TASK_PID", ""))
        if step.process and step.process.pid in (task, int(stat_fields(task)[1])):
            return task
    return None


def find_step() -> Step:
    """The step that the environment describes."""
    job = _number("SLURM_JOB_ID")
    step, process = _find_step_process(job)
    # A job that was submitted from a step inherits that step's environment.
    is_job_wide = step.partition("-")[0] in ("batch", "interactive")
    variable = "SLURM_JOB_GPUS" if is_job_wide else "SLURM_STEP_GPUS"
    listed = os.environ.get(variable, "")
    if not re.fullmatch(r"([0-9]{1,4}(,[0-9]{1,4})*)?", listed):
        raise _changed(variable)
    gpus = tuple(sorted({int(each) for each in listed.split(",") if each}))
    # A task with GPUs of its own needs its own agent. Confined ones may all be told of GPU 0.
    if gpus and len(gpus) < int(_number("SLURM_GPUS_ON_NODE")):
        step += f"-task{_number('SLURM_LOCALID')}"
    return Step(job, _number("SLURM_RESTART_COUNT"), step, gpus, process)


def _number(variable: str) -> str:
    text = os.environ.get(variable) or "0"
    if not re.fullmatch("[0-9]{1,10}", text):
        raise _changed(variable)
    return text


def _changed(variable: str) -> SettingsError:
    return SettingsError(f"{variable} is {os.environ[variable]!r:.80}; leave it as Slurm sets it")


def _find_step_process(job: str) -> tuple[str, Identity | None]:
    """The step's name, and its slurmstepd. An agent is not among that one's descendants."""
    named = "batch"
    if os.environ.get("SLURM_STEP_ID") or (
        "SLURM_STEP_GPUS" in os.environ and "SLURM_JOB_GPUS" not in os.environ
    ):
        named = _number("SLURM_STEP_ID").replace(_INTERACTIVE_STEP, "interactive")
    with suppress(OSError):
        task = int(_number("SLURM_TASK_PID"))
        parent = int(stat_fields(task)[1])
        if parent > 1 and not os.access(f"/proc/{parent}/stat", os.R_OK):  # hidepid
            return f"{named}-{task}", identify(task)
        if step := _step_of_daemon(parent, job):
            return step, identify(parent)
    sees_slurm = False
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if _step_of_daemon(pid, job) == named:
                return named, identify(pid)
            sees_slurm |= _read_if_roots(pid, "comm") == b"slurmd\n"
    if sees_slurm:
        raise SettingsError(
            f"step {job}.{named} of Slurm has ended, but this process has its environment; "
            "start the work from a job that runs"
        )
    return named, None


def _step_of_daemon(pid: int, job: str) -> str | None:
    title = _TITLE.match(_read_if_roots(pid, "cmdline"))
    return title[2].decode() if title and title[1].decode() == job else None


def _read_if_roots(pid: int, name: str) -> bytes:
    """A file of /proc/PID, or nothing unless root owns the process: any user can fake a title."""
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        if b"\nUid:\t0\t" not in file.read(4096):
            return b""
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(256)
