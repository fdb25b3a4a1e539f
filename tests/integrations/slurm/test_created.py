"""A container that a job has created and never started."""

import json


def test_a_created_container_ends_with_its_step(slurm):
    (slurm.work / "idle.json").write_text(json.dumps({"command": ["true"], "name": "idle"}))
    state = "--state-dir=/tmp/created-state"
    script = f"""
        srun --overlap sh -c 'asynccontainer {state} launch --no-start idle.json'
        asynccontainer {state} wait idle
        echo ended; sleep 998"""
    job = slurm.submit(script)
    assert "idle was stopped before it ran" in slurm.printed(job, "ended")
    slurm.out(f"scancel {job}")
    slurm.finish(job)
