"""The entry point: runs one command, and turns its errors into a message and an exit code."""

import os
import sys
from importlib import import_module

from asynccontainer.cli import codes
from asynccontainer.cli.args import parsing
from asynccontainer.cli.args.catalog import COMMANDS, UsageError
from asynccontainer.cli.display import output
from asynccontainer.client.waiting import wake_on_signals
from asynccontainer.errors import Error
from asynccontainer.settings import sources


def main() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    output.fill_closed_streams()
    wake_on_signals()
    failure = codes.FAILED
    try:
        arguments, given = parsing.parse(sys.argv[1:])
        command = COMMANDS[arguments.command]
        failure = command.failure
        module, _, function = command.handler.rpartition(".")
        handler = getattr(import_module(f"asynccontainer.cli.commands.{module}"), function)
        code: int | None = handler(arguments, sources.gather(given))
        if command.relays:
            # These commands buffer no output, and unloading their modules would add 6 ms.
            os._exit(code or 0)
        return code or 0
    except KeyboardInterrupt:
        return codes.INTERRUPTED
    except BrokenPipeError:
        return codes.PIPE_CLOSED
    except UsageError as error:
        output.complain(str(error))
        return error.code
    except (Error, OSError) as error:
        output.complain(str(error))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        output.complain(f"internal error: {error!r}\nPYTHONDEVMODE=1 shows where it happened.")
    return failure
