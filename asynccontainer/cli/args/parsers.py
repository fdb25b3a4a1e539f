"""argparse's parsers for the commands, and their help."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from contextlib import suppress
from os import get_terminal_size
from typing import Any, NoReturn

from asynccontainer.cli.args.catalog import COMMANDS, UsageError
from asynccontainer.cli.display import output
from asynccontainer.settings import sources


class _Formatter(RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # Left to find the width itself, argparse imports shutil and its compressors on every call.
        columns = 100
        with suppress(OSError):
            columns = min(get_terminal_size().columns or columns, columns)
        super().__init__(prog, max_help_position=30, width=max(columns - 1, 40))


class _Parser(ArgumentParser):
    """The parser of one command; or, for None, the one that gives the general help."""

    def __init__(self, command: str | None, description: str) -> None:
        super().__init__(
            f"asynccontainer {command}" if command else "asynccontainer",
            description=description,
            formatter_class=_Formatter,
            allow_abbrev=False,
            conflict_handler="resolve",  # To `run`, as to Docker, -h is the host name.
        )
        self._command = command

    def add_settings(self) -> None:
        group = self.add_argument_group(
            "settings",
            "Before or after the command, or in the environment, as in ASYNCCONTAINER_STATE_DIR.",
        )
        for name, metavar, help in sources.OPTIONS:
            group.add_argument(sources.flag(name), metavar=metavar, help=help)

    def error(self, message: str) -> NoReturn:
        raise UsageError(self._command, message)

    def print_help(self, file: object = None) -> None:
        output.write_line(self.format_help().rstrip())


def read(name: str, words: list[str]) -> dict[str, Any]:
    """The values of a command's arguments and of the settings. Help exits."""
    command = COMMANDS[name]
    parser = _Parser(name, f"{command.summary[0].upper()}{command.summary[1:]}.")
    parser.usage = f"%(prog)s [SETTINGS] {command.synopsis}".rstrip()
    parser.epilog = f"example:\n  asynccontainer {command.example}"
    for argument in command.arguments:
        added = parser.add_argument(*argument.names, **argument.options)
        added.required &= added.nargs != "..."
    parser.add_settings()
    arguments, rest = parser.parse_known_args(words)
    for word in rest:
        if "refs" not in arguments or word.startswith("-"):
            raise UsageError(name, f"{name} does not take {word!r}")
        arguments.refs.append(word)  # It came after a flag, as in `rm a -f b`.
    # argparse takes the -15 of `kill -15 train` for a container, and `train` would get SIGKILL.
    before_dashes = words[: words.index("--")] if "--" in words else words
    for word in getattr(arguments, "refs", ()):
        if word.startswith("-") and word[1:].isdecimal() and word in before_dashes:
            remedy = f"; did you mean --signal {word[1:]}?" if name == "kill" else ""
            raise UsageError(name, f"{name} does not take {word!r}{remedy}")
    return vars(arguments)


def show_help() -> NoReturn:
    """Print the general help, and exit."""
    commands = "\n".join(f"  {name:<12}{each.summary}" for name, each in COMMANDS.items())
    parser = _Parser(None, f"Run containers on a GPU host.\n\ncommands:\n{commands}")
    parser.usage = "%(prog)s [SETTINGS] COMMAND [ARGUMENTS]"
    parser.epilog = "'asynccontainer COMMAND --help' describes a command."
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    parser.add_settings()
    parser.print_help()
    raise SystemExit(0)
