"""`make demo`: a first container, then a GPU queue whose agent is killed. Fails if a job does."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.driver import make_driver

CHECKOUT = Path(__file__).resolve().parents[1]
PROGRAM = [sys.executable, "-m", "asynccontainer"]
PATIENCE_SECONDS = 300
IS_ROOT = os.geteuid() == 0
# A job holds its GPU until the demo lets it go, so the story is the same on a host of any speed.
JOB = "nvidia-smi -L || exit 1; until [ -e /gate/open ]; do sleep 0.1; done; exit {code}"


def say(text):
    print(f"\n# {text}", flush=True)


def command(*arguments, **options):
    return subprocess.run(
        [*PROGRAM, *arguments], text=True, cwd=CHECKOUT, timeout=PATIENCE_SECONDS, **options
    )


def show(*arguments, **options):
    print(f"$ asynccontainer {shlex.join(arguments)}", flush=True)
    return command(*arguments, check=True, **options)


def ask(*arguments):
    return json.loads(command(*arguments, "--json", stdout=subprocess.PIPE, check=True).stdout)


def expect(holds, promise):
    if not holds:
        sys.exit(f"The demo failed. It expected that {promise}.")


def choose_gpus(directory):
    """Says whose GPUs the demo uses, and gives their number."""
    if gpus := ask("agent", "--check")["gpus"]:
        say(f"Using this host's GPUs, of which there are {len(gpus)}.")
        return len(gpus)
    driver = make_driver(directory / "driver", gpus=2)
    os.environ["ASYNCCONTAINER_NVIDIA_DRIVER_ROOT"] = str(driver.root)
    os.environ["ASYNCCONTAINER_LEASE_DIR"] = str(directory / "leases")
    say("No NVIDIA GPU was found, so the two GPUs here are the tests' MOCK driver.")
    if IS_ROOT:
        print("# They compute nothing. The containers and the kernel's device checks are real.")
    else:
        print("# They compute nothing, and their device nodes are files. The containers are real.")
    return len(driver.gpus)


def choose_cgroup(name):
    """On v2, no limit can be set beneath a cgroup that holds other processes, such as a shell."""
    unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    if IS_ROOT and unified and "ASYNCCONTAINER_CGROUP_PARENT" not in os.environ:
        os.environ["ASYNCCONTAINER_CGROUP_PARENT"] = f"/{name}"
        say(f"This host has cgroup v2 alone, so every command has --cgroup-parent /{name}.")


@contextmanager
def running_agent():
    print("$ asynccontainer agent &", flush=True)
    # In a session of its own, so that Ctrl-C leaves it to remove the jobs.
    with subprocess.Popen(
        [*PROGRAM, "agent"], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as agent:
        try:
            expect(agent.stdout.readline() == "ready\n", "the agent would start")
            yield agent
        finally:
            agent.terminate()


def launch_without_root(directory):
    """examples/hello.json has limits, which not every user can set."""
    shared = directory / "shared"
    shared.mkdir()
    say("Without root: the container's root is you, and so what it writes to a volume is yours.")
    spec = {
        "command": 'echo "Hello from $(hostname), where I am $(id -un)." | tee /shared/greeting',
        "hostname": "a-container",
        "volumes": [{"source": str(shared), "target": "/shared"}],
    }
    show("launch", "--rm", "-", input=json.dumps(spec))
    print("$ ls -l shared/greeting", flush=True)
    subprocess.run(["ls", "-l", "shared/greeting"], cwd=directory, check=True)
    expect((shared / "greeting").stat().st_uid == os.geteuid(), "the file would be this user's")

    say("Limits need a cgroup that is delegated to you. Without one they are refused, not ignored.")
    print("$ asynccontainer launch --rm examples/hello.json", flush=True)
    done = command("launch", "--rm", "examples/hello.json", capture_output=True)
    print(done.stdout + done.stderr, end="", flush=True)
    is_refused = done.returncode == 125 and "cannot enforce resources." in done.stderr
    expect(done.returncode == 0 or is_refused, "its limits would be enforced or refused")


def launch_jobs(gate, gpus):
    """Gives each job's exit code, by name."""
    codes = {f"job-{number}": 10 + number for number in range(1, gpus + 4)}
    say(f"{len(codes)} jobs want one GPU each. job-N will exit with 10 + N.")
    for name, code in codes.items():
        spec = {
            "command": JOB.format(code=code),
            "resources": {"gpus": 1},
            "volumes": [{"source": str(gate), "target": "/gate", "read_only": True}],
            "timeout": PATIENCE_SECONDS,
        }
        show("launch", "-d", "--name", name, "-", input=json.dumps(spec), stderr=subprocess.STDOUT)
    show("ps")
    show("gpus")
    states = [job["state"] for job in ask("ps")]
    expect(states.count("queued") >= len(codes) - gpus, "the jobs without a GPU would queue")
    return codes


def check_jobs(codes):
    for name, code in codes.items():
        ended = command("wait", name).returncode
        print(f"$ asynccontainer wait {name}; echo $?\n{ended}", flush=True)
        expect(ended == code, f"{name} would exit with {code}")
        log = command("logs", name, stdout=subprocess.PIPE, check=True).stdout
        held = ask("inspect", name)["gpus"]
        expect(log.count("UUID: GPU-") == 1 and held[0] in log, f"{name} would see its GPU alone")
    show("logs", next(iter(codes)))
    show("ps", "-a")


def tell_story(directory):
    gate = directory / "gate"
    gate.mkdir()
    choose_cgroup(directory.name)
    gpus = choose_gpus(directory)

    say("A first container.")
    with running_agent() as agent:
        if IS_ROOT:
            show("launch", "--rm", "examples/hello.json")
        else:
            launch_without_root(directory)
        codes = launch_jobs(gate, gpus)
        say("The agent is killed. The running jobs go on, and may end while it is away.")
        print(f"$ kill -9 {agent.pid}", flush=True)
        agent.kill()
    (gate / "open").touch()

    say("Its watchdog starts a new agent, which takes over the jobs and the queue.")
    check_jobs(codes)
    command("prune", stdout=subprocess.DEVNULL, check=True)
    command("agent", "stop", check=True)
    say(f"All {len(codes)} jobs ran once, each on one GPU, and ended with the right code.")


def remove_jobs():
    if ids := command("ps", "-a", "-q", capture_output=True).stdout.split():
        command("rm", "-f", *ids, capture_output=True)
    command("agent", "stop", capture_output=True)


def main():
    # Settings meant for the host's own agent must not lead the demo to that agent's containers.
    for name in ("ASYNCCONTAINER_SOCKET", "ASYNCCONTAINER_CONFIG"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="asynccontainer-demo-", dir="/var/tmp") as directory:
        os.environ["ASYNCCONTAINER_STATE_DIR"] = f"{directory}/state"
        try:
            tell_story(Path(directory))
        except BaseException:
            remove_jobs()
            raise


if __name__ == "__main__":
    try:
        main()
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        sys.exit(f"The demo failed. {error}")
    except KeyboardInterrupt:
        sys.exit(130)
