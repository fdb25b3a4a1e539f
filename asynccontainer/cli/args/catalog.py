"""Every command and its arguments. To add one, write its handler and enter it here."""

from __future__ import annotations

from asynccontainer.cli import codes
from asynccontainer.cli.args import docker_flags
from asynccontainer.cli.args.model import Argument, BadValue, Command
from asynccontainer.cli.args.model import switch as _switch
from asynccontainer.errors import Error


def _line_count(text: str) -> int | None:
    if text == "all":
        return None
    if not text.isdecimal() or len(text) > 18:
        raise BadValue(f"{text!r} is not a number of lines, or 'all'")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not 0 <= seconds < float("inf"):
        raise BadValue(f"{text!r} is not a number of seconds, such as 30")
    return seconds


def _event_number(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise BadValue(f"{text!r} is not the number of an event, or 0")
    return int(text)


def _signal(text: str) -> int:
    import signal

    known = {name: int(number) for name, number in signal.Signals.__members__.items()}
    known |= {f"SIG{number}": number for number in range(1, signal.NSIG)}
    if found := known.get("SIG" + text.upper().removeprefix("SIG")):
        return found
    raise BadValue(f"{text!r} is not a signal's name or number, such as TERM or 15")


_REF_HELP = "an id, a unique prefix of one, or a name"
_REF = Argument("ref", metavar="ID", help=_REF_HELP)
_REFS = Argument("refs", metavar="ID", nargs="+", help=_REF_HELP)
_SPEC = Argument("spec", metavar="SPEC", help="a JSON file, or - for standard input")
_JSON = _switch("--json", help="print JSON")
_ALWAYS_JSON = _switch("--json", help="print JSON, as it does anyway")

COMMANDS = {
    "launch": Command(
        "cli.commands.launch.launch",
        "run a spec, stream its output and exit with its code",
        _SPEC,
        _switch("-d", "--detach", help="print the id and return once it is running or queued"),
        _switch("--rm", help="remove the container when it has ended"),
        _switch("-i", "--interactive", help="pass on standard input; with -d, keep it open"),
        _switch("-t", "--tty", help="give the command a terminal"),
        Argument("--name", metavar="NAME", help="a name in place of the spec's"),
        _switch("--json", help="with -d, print the status in place of the id"),
        example="launch -d --name train spec.json",
        relays=True,
    ),
    "run": Command(
        "cli.commands.run.run",
        "run an image, with Docker's flags",
        *docker_flags.ARGUMENTS,
        example="run --rm --gpus 1 -v .:/work debian:12 nvidia-smi",
        unsupported=docker_flags.UNSUPPORTED,
        relays=True,
    ),
    "ps": Command(
        "cli.commands.ps.ps",
        "list containers",
        _switch("-a", "--all", help="include those that have ended"),
        _switch("-q", "--quiet", help="print only the ids"),
        Argument(
            "-f",
            "--filter",
            metavar="FILTER",
            action="append",
            default=[],
            help="only those with label=KEY[=VALUE], state=STATE or name=TEXT",
        ),
        _JSON,
        example="ps -a --filter label=sweep=lr --filter state=terminated",
    ),
    "inspect": Command(
        "cli.commands.ps.inspect",
        "print a container's status",
        _REF,
        _ALWAYS_JSON,
        example="inspect train",
    ),
    "logs": Command(
        "cli.commands.logs.logs",
        "print a container's output",
        _REF,
        _switch("-f", "--follow", help="go on until the container ends"),
        Argument("-n", "--tail", metavar="N", type=_line_count, help="only the last N lines"),
        Argument("--since", metavar="TIME", help="such as 10m, 2026-03-01T12:00Z or Unix seconds"),
        _switch("-t", "--timestamps", help="begin each line with its time, in UTC"),
        example="logs -f --tail 20 train",
    ),
    "stats": Command(
        "cli.commands.stats.stats",
        "show what containers use, live on a terminal",
        Argument("refs", metavar="ID", nargs="*", help=f"{_REF_HELP} (default: all live ones)"),
        _switch("--no-stream", help="print one table, even on a terminal"),
        _JSON,
        example="stats --json train",
    ),
    "events": Command(
        "cli.commands.logs.events",
        "print each change of a container's state, as it happens",
        Argument("--after", metavar="N", type=_event_number, help="go on after event N; 0 for all"),
        _switch("--no-follow", help="print those that are kept, and end"),
        _switch("--json", help="print a line of JSON for each"),
        example="events --json --after 120",
    ),
    "exec": Command(
        "cli.commands.exec.execute",
        "run a command in a running container, and exit with its code",
        _switch("-i", "--interactive", help="pass on standard input"),
        _switch("-t", "--tty", help="give the command a terminal"),
        Argument(
            "-e", "--env", metavar="NAME[=VALUE]", action="append", default=[], help="a variable"
        ),
        Argument("-u", "--user", metavar="USER", help="name, uid, name:group or uid:gid"),
        Argument("-w", "--workdir", metavar="FOLDER", help="where it starts"),
        Argument("--timeout", metavar="TIME", help="kill it and its descendants after, say, 10m"),
        _REF,
        Argument("words", metavar="COMMAND", nargs="...", help="a program and its arguments"),
        example="exec -it train bash",
        unsupported=dict.fromkeys(("-d", "--detach"), "use sh -c 'COMMAND &'"),
        relays=True,
    ),
    "attach": Command(
        "cli.commands.launch.attach",
        "join a container's input and output; Ctrl-P Ctrl-Q detaches",
        _REF,
        _switch("--no-stdin", help="only show its output"),
        _switch("--sig-proxy", help="pass Ctrl-C and other signals on to it, as launch does"),
        example="attach shell",
        relays=True,
    ),
    "wait": Command(
        "cli.commands.launch.wait",
        "wait for a container to end, and exit with its code",
        _REF,
        _switch("--json", help="print its final status"),
        example="wait train",
        relays=True,
    ),
    "stop": Command(
        "cli.commands.stop.stop",
        "end containers: SIGTERM, then SIGKILL after a grace period",
        _REFS,
        Argument(
            "--grace", metavar="S", type=_seconds, help="seconds (default: its stop_grace, or 10)"
        ),
        example="stop --grace 60 train",
    ),
    "kill": Command(
        "cli.commands.stop.kill",
        "send a signal to containers",
        _REFS,
        Argument(
            "-s",
            "--signal",
            metavar="SIGNAL",
            type=_signal,
            default=9,
            help="a name or number (default: KILL)",
        ),
        example="kill -s USR1 train",
    ),
    "cp": Command(
        "cli.commands.cp.copy",
        "copy a file or folder into or out of a container",
        Argument("source", metavar="SOURCE", help="PATH or ID:PATH; with /. a folder's contents"),
        Argument("target", metavar="TARGET", help="ID:PATH or PATH"),
        _switch("-L", "--follow-link", help="if SOURCE is a link, copy what it leads to"),
        example="cp train:/results ./results",
    ),
    "rm": Command(
        "cli.commands.stop.remove",
        "remove containers, with their logs and writable layers",
        _REFS,
        _switch("-f", "--force", help="kill those that have not ended"),
        example="rm -f train",
    ),
    "prune": Command(
        "cli.commands.stop.prune",
        "remove your ended containers, nameless images and unused layers",
        _switch("-a", "--all", help="remove every image that no container uses"),
        _switch("--all-users", help="as root, remove those of every member too"),
        Argument("--older-than", metavar="TIME", help="only what is older than, say, 7d"),
        _switch("--dry-run", help="list what would go, and remove nothing"),
        _switch("-f", "--force", help="with --all-users, do not ask first"),
        _JSON,
        example="prune --all --older-than 7d",
    ),
    "pull": Command(
        "cli.commands.images.pull",
        "bring an image into the store, or up to date",
        Argument(
            "image",
            metavar="IMAGE",
            help="a name such as debian:12, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE",
        ),
        _switch("-q", "--quiet", help="show no progress"),
        _switch("--json", help="print the image in place of its id"),
        example="pull debian:12",
    ),
    "images": Command(
        "cli.commands.images.images",
        "list the stored images",
        _switch("-q", "--quiet", help="print only the ids"),
        _JSON,
        example="images --json",
    ),
    "rmi": Command(
        "cli.commands.images.remove",
        "remove images that no container uses",
        Argument(
            "refs", metavar="IMAGE", nargs="+", help="a name, an id or a unique prefix of one"
        ),
        _JSON,
        example="rmi debian:12",
    ),
    "gpus": Command(
        "cli.commands.gpus.show",
        "show the GPUs of the pool, their holders and the queue",
        Argument(
            "action",
            nargs="?",
            choices=["drain", "resume"],
            metavar="drain|resume",
            help="take GPUs out of the pool, or put drained or faulty ones back",
        ),
        Argument("refs", metavar="GPU", nargs="*", help="an index, a slice such as 0:1, or a UUID"),
        _switch("--watch", help="on a terminal, keep it up to date until Ctrl-C"),
        _switch("--topology", help="print how the GPUs are linked"),
        _JSON,
        example="gpus --watch",
    ),
    "usage": Command(
        "cli.commands.usage.usage",
        "report GPU-hours by user and period",
        Argument("--since", metavar="TIME", help="such as 30d, 2026-03-01 or Unix seconds"),
        Argument("--until", metavar="TIME", help="the end, which is not included (default: now)"),
        Argument(
            "--by",
            metavar="PERIOD",
            choices=["day", "week", "month", "total"],
            default="month",
            help="%(choices)s (default: month)",
        ),
        Argument("--user", metavar="USER", help="only this name or uid"),
        _JSON,
        _switch("--csv", help="print CSV"),
        example="usage --since 30d --by week",
    ),
    "agent": Command(
        "cli.commands.agent.agent",
        "run the agent in the foreground, check its settings, or stop it",
        Argument(
            "action",
            nargs="?",
            choices=["stop"],
            metavar="stop",
            help="end the running agent; containers go on",
        ),
        _switch("--check", help="validate the settings, print the resources and exit"),
        _switch("--json", help="with --check, print JSON"),
        _switch("--print-unit", help="print a systemd unit that runs it with these settings"),
        example="agent --check --nvidia-gpu-devices 0,1",
    ),
    "settings": Command(
        "cli.commands.settings.settings",
        "show each setting and where it came from, or forget saved ones",
        Argument(
            "action", nargs="?", choices=["reset"], metavar="reset", help="forget saved settings"
        ),
        Argument("names", metavar="NAME", nargs="*", help="the settings to forget (default: all)"),
        _JSON,
        example="settings reset nvidia_gpu_devices",
    ),
    "validate": Command(
        "cli.commands.validate.validate",
        "check a spec and print it in full",
        _SPEC,
        _ALWAYS_JSON,
        example="validate spec.json",
    ),
    "convert": Command(
        "cli.commands.validate.convert",
        "print the spec that equals a Mesos task or a Marathon app",
        Argument("spec", metavar="FILE", help="a JSON file, or - for standard input"),
        _ALWAYS_JSON,
        example="convert app.json",
    ),
    "schema": Command(
        "cli.commands.validate.schema",
        "print the JSON Schema of a spec",
        _ALWAYS_JSON,
        example="schema > spec.schema.json",
    ),
    "doctor": Command(
        "cli.commands.doctor.doctor",
        "find out what this host can do, and how to mend what it cannot",
        _JSON,
        example="doctor --json",
    ),
    "completion": Command(
        "cli.commands.completion.completion",
        "print the script that completes commands, flags and names in a shell",
        Argument("shell", metavar="SHELL", choices=["bash", "zsh", "fish"], help="%(choices)s"),
        Argument("--line", metavar="TEXT", help="print what may end this line, as the script asks"),
        example="completion bash > ~/.local/share/bash-completion/completions/asynccontainer",
    ),
}

# Commands that people know from Docker, and what to do without them.
UNSUPPORTED = {
    "login": "'docker login' and 'podman login' write the files that a pull reads",
}


class UsageError(Error):
    """The command line makes no sense. `command` is None if it names none."""

    def __init__(self, command: str | None, cause: str) -> None:
        program = f"asynccontainer {command}" if command else "asynccontainer"
        super().__init__(f"{cause}\nSee '{program} --help'.")
        self.code = COMMANDS[command].bad_usage if command else codes.BAD_USAGE
