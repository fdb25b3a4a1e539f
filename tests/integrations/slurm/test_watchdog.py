"""An agent that dies inside a job is replaced there, and nothing of it outlasts the job."""

import json
import sys

from tests.integrations.slurm.cluster import until

CPUS = "grep Cpus_allowed_list /proc/self/status"
PEER = (
    "import socket, sys; line = socket.socket(socket.AF_UNIX); line.connect(sys.argv[1]); "
    "print(line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED))"
)


def test_a_restarted_agent_stays_in_its_job_and_ends_with_it(slurm):
    specs = {
        "always": {"command": ["sleep", "999"], "restart": "always"},
        "cpus": {"command": CPUS},
    }
    for name, spec in specs.items():
        (slurm.work / f"{name}.json").write_text(json.dumps(spec))
    # The job's shell has one CPU, as under task/affinity.
    script = f"""
        taskset -pc 0 $$ > /dev/null
        state=/var/lib/asynccontainer/slurm/$SLURM_JOB_ID-0.batch
        asynccontainer launch -d always.json
        kill -9 $({sys.executable} -c '{PEER}' $state/agent.sock)
        until grep -qs 'starting another' $state/agent.log; do sleep 0.1; done
        asynccontainer launch --rm cpus.json
        echo holding; sleep 998"""
    job = slurm.submit(script)
    assert "Cpus_allowed_list:\t0\n" in slurm.printed(job, "holding")
    slurm.out(f"scancel {job}")
    slurm.finish(job)
    until(lambda: not slurm.processes(), "the job's processes to end")
