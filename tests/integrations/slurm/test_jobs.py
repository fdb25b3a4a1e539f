"""Jobs of a real Slurm, by root and by an ordinary user."""

import json
import re

import pytest

from tests.integrations.slurm.cluster import until
from tests.support.users import CHECKOUT

START = "asynccontainer launch -d"
LIST_GPUS = "asynccontainer launch --rm list.json"
SLEEP = {"command": ["sleep", "999"]}
SPECS = {
    "list": {"command": ["nvidia-smi", "-L"], "resources": {"gpus": "all"}},
    "plain": SLEEP,
    "docker": SLEEP | {"containerizer": "docker", "image": "debian:12"},
    "one": SLEEP | {"resources": {"gpus": 1}},
    "all": SLEEP | {"resources": {"gpus": "all"}, "restart": "always", "name": "holder"},
}
HOLD = "echo holding; sleep 998"


@pytest.fixture(autouse=True)
def specs(slurm):
    for name, spec in SPECS.items():
        (slurm.work / f"{name}.json").write_text(json.dumps(spec))


def uuids(text):
    return set(re.findall(r"GPU-[0-9a-f-]{36}", text))


def given(slurm, text):
    numbers = re.search(r"gres=(\S*)", text)[1]
    return {slurm.uuid(int(each)) for each in numbers.split(",")}


def end(slurm, *jobs):
    slurm.out(f"scancel {' '.join(jobs)}")
    for job in jobs:
        slurm.finish(job)
    until(lambda: not slurm.processes(), "the jobs' processes to end")
    until(lambda: "slurmstepd:" not in slurm.out("ps -e -o args="), "their slurmstepd to end")


def test_jobs_keep_to_their_own_and_leave_nothing(slurm):
    user = not slurm.confined  # Only root's containers have cgroups.
    script = f"""
        echo gres=$SLURM_JOB_GPUS
        {LIST_GPUS}
        {START} all.json
        {START} one.json
        asynccontainer ps
        {HOLD}"""
    jobs = [slurm.submit(script, f"--gpus={count}", user=user) for count in (1, 2)]
    for job in jobs:
        text = slurm.printed(job, "holding")
        assert uuids(text) == given(slurm, text), text
        assert re.findall(r" (running|queued) ", text) == ["running", "queued"], text
    assert len(slurm.processes()) >= 10
    for pid in slurm.processes() if slurm.confined else ():
        places = slurm.out(f"grep -E 'devices|freezer' /proc/{pid}/cgroup").split()
        assert all(re.search(f"/job_({'|'.join(jobs)})/", each) for each in places), places
    end(slurm, *jobs)
    false_start = "/var/lib/asynccontainer/slurm/999-0.batch"
    if not user:
        slurm.out(f"install -D /dev/null {false_start}/start.lock; touch -d -2hours {false_start}")
    late = slurm.sh(f"SLURM_JOB_ID={jobs[0]} SLURM_JOB_GPUS=0 {LIST_GPUS}", user=user)
    assert f"step {jobs[0]}.batch of Slurm has ended" in late.stderr

    # A job with no GPU has no pool. Its agent tidies up, and its container ends with the script.
    last = slurm.submit(f"{LIST_GPUS}; {START} plain.json; asynccontainer agent stop", user=user)
    assert f"Slurm job {last} has no GPU" in slurm.finish(last)
    until(lambda: not slurm.processes(), "a container without an agent to end")
    places = "/var/lib /var/tmp/asynccontainer-* /home /run/asynccontainer /tmp"
    left = slurm.sh(f"find {places} -name 'GPU-*.json' -o -path '*/slurm/*' -prune").stdout
    assert not re.search(rf"/slurm/({'|'.join(jobs)})-|GPU-", left), left
    assert f"/slurm/{last}-0.batch" in left
    assert false_start not in left
    assert [slurm.job_cgroups(job) for job in jobs] == [[], []]
    assert slurm.out("sinfo -h -o %t").strip() == "idle"


def test_steps_and_tasks_have_their_own_gpus(slurm):
    inner = f"echo gres=$SLURM_JOB_GPUS; {LIST_GPUS}"
    job = slurm.submit(
        f"""
        srun -n2 --gpus-per-task=1 -o task%t.$SLURM_JOB_ID {LIST_GPUS}
        srun -n1 --gres=none {LIST_GPUS}
        srun -n1 --gpus=2 sbatch --parsable --gpus=1 --wrap '{inner}' > inner.$SLURM_JOB_ID
        srun -n1 --gpus=2 sbatch --parsable --wrap '{LIST_GPUS}' >> inner.$SLURM_JOB_ID
        echo gres=$SLURM_JOB_GPUS""",
        "-n2 --gpus=2",
    )
    text = slurm.finish(job)
    tasks = [uuids((slurm.work / f"task{each}.{job}").read_text()) for each in (0, 1)]
    assert [len(each) for each in tasks] == [1, 1]
    assert tasks[0] | tasks[1] == given(slurm, text)
    assert "has no GPU" in text
    # These inherit the variables of the step that submitted them.
    with_one, with_none = map(slurm.finish, (slurm.work / f"inner.{job}").read_text().split())
    assert uuids(with_one) == given(slurm, with_one)
    assert "has no GPU" in with_none


@pytest.mark.parametrize("slurm", ["loose"], indirect=True)
def test_no_setting_leads_out_of_the_job(slurm):
    common, outside = "--state-dir /run/common", "--state-dir /run/outside"
    slurm.out(f"{START} {outside} plain.json")
    first = slurm.submit(
        f"{START} {common} one.json; {START} {common} one.json; {HOLD}",
        "--gpus=1",
    )
    slurm.printed(first, "holding")
    refusals = {
        f"ps {common}": f"belongs to Slurm job {first}",
        "ps --socket /run/common/agent.sock": f"belongs to Slurm job {first}",
        f"agent {common}": f"in use by step {first}.batch",
        f"ps {outside}": "runs outside Slurm",
        f"agent {outside}": "runs outside Slurm",
        f"agent --nvidia-gpu-devices {slurm.uuid(0)}": "is not in Slurm job",
        "agent --cgroup-parent /elsewhere": "would take containers out of Slurm job",
        "launch docker.json": "outside this Slurm job",
    }
    second = slurm.submit("\n".join(f"asynccontainer {each}; echo @" for each in refusals), "-G1")
    for wanted, said in zip(refusals.values(), slurm.finish(second).split("@"), strict=False):
        assert wanted in said
    slurm.out(f"asynccontainer agent stop {outside}")
    said = slurm.sh(f"srun asynccontainer agent {outside}").stderr
    assert "has containers from outside Slurm" in said
    # The shell of salloc is outside the job.
    slurm.out(
        f"salloc -G1 sh -c 'asynccontainer rm {outside} -f $(asynccontainer ps {outside} -q)'"
    )
    slurm.out(f"asynccontainer agent stop {outside}")
    end(slurm, first)
    # A later job may have the directory, but does not run what the first left in its queue.
    assert slurm.out(f"srun -G1 asynccontainer ps -q {common}") == ""
    until(lambda: not slurm.processes(), "the last agent to end")


@pytest.mark.parametrize("slurm", ["loose"], indirect=True)
def test_arrays_and_requeued_jobs_get_new_agents_and_never_the_shared_one(slurm):
    shared = "--state-dir /run/shared --socket /run/asynccontainer/agent.sock"
    slurm.out(
        f"mkdir -p /run/asynccontainer; read _ < <(asynccontainer agent {shared} 2>/dev/null)"
        f" && {START} plain.json --name outsider"
    )
    script = f"""
        {START} plain.json --name only
        asynccontainer ps
        echo run${{SLURM_RESTART_COUNT:-0}}
        {HOLD}"""
    job = slurm.submit(script, "--array=0-1 -o slurm-%A%a.out --requeue")

    def names(task, run):
        until(lambda: run in slurm.output(f"{job}{task}"), run)
        return re.findall(r"(\w+) +running", slurm.output(f"{job}{task}"))

    assert [names(0, "run0"), names(1, "run0")] == [["only"], ["only"]]
    slurm.out(f"scontrol requeuehold {job}_0")
    until(lambda: slurm.out(f"squeue -h -o %t -j {job}_0").strip() == "PD", "the requeueing")
    # Slurm would wait two minutes. In the second of the requeueing, it kills the job as revoked.
    slurm.out(f"scontrol update job={job}_0 starttime=now+2; scontrol release {job}_0")
    assert names(0, "run1") == ["only"]
    slurm.out("asynccontainer rm -f outsider && asynccontainer agent stop")
    end(slurm, job)


@pytest.mark.parametrize("slurm", ["confined"], indirect=True)
def test_the_example(slurm):
    job = slurm.out(f"sbatch --parsable {CHECKOUT}/examples/sweep.sbatch", user=True).strip()
    text = slurm.finish(job)
    assert len(re.findall(r"rate \S+ on GPU", text)) == 3, text
    assert uuids(text) <= {slurm.uuid(0), slurm.uuid(1)}
    until(lambda: not slurm.processes(), "the agent to end")
