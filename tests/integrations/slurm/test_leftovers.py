"""What a step's agent must leave alone as it tidies up. Plain folders stand in for cgroups."""

import fcntl
import os

from asynccontainer.integrations.slurm import claims, leftovers
from asynccontainer.integrations.slurm.step import Step
from asynccontainer.linux.process import identify

OURS = Step("7", "1", "batch", (), None)


async def test_only_a_steps_abandoned_directory_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "_steps_directory", lambda: str(tmp_path))
    for name in ("5-0.batch", "6-0.0-task1", "chosen"):
        (tmp_path / name).mkdir()
        for lock in ("start.lock", "agent.lock"):
            (tmp_path / name / lock).touch()
        os.utime(tmp_path / name, (0, 0))
    with (tmp_path / "6-0.0-task1/agent.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        await leftovers.sweep(OURS)
    assert sorted(os.listdir(tmp_path)) == ["6-0.0-task1", "chosen"]


async def test_a_requeued_job_keeps_the_cgroups_of_its_new_run(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "_steps_directory", lambda: str(tmp_path))
    step = tmp_path / "job_7/step_batch"
    (step / "task_special").mkdir(parents=True)
    (step / "cgroup.procs").write_text("123\n")
    earlier = OURS._replace(restarts="0", process=identify(os.getpid()))
    monkeypatch.setattr(claims, "is_alive", lambda _: False)
    note = tmp_path / f"{earlier.name}.slurm"
    claims.write(str(note), claims.StepClaim(earlier, 1, [str(step)]))
    await leftovers.sweep(OURS)
    assert (step / "task_special").exists()
    assert note.exists()
    (step / "cgroup.procs").unlink()
    await leftovers.sweep(OURS)
    assert os.listdir(tmp_path) == ["job_7"]
    assert not step.exists()
