"""The background agent, as `locator` starts it.

The argument is the settings in JSON, standard input is `start.lock`, locked, and standard error the
log. Standard output closes once the agent listens; before that, a NUL and JSON there are an error.
A line there that begins with SOH is a warning.
"""

import json
import os
import sys
from contextlib import suppress

from asynccontainer.errors import Error
from asynccontainer.linux import inheritance
from asynccontainer.protocol import frames
from asynccontainer.settings import batch


class _Report:
    """The pipe to whoever waits for this agent."""

    def __init__(self) -> None:
        self._pipe: int | None = os.dup(1)
        os.dup2(2, 1)

    def warn(self, text: str) -> None:
        for descriptor, prefix in ((self._pipe, "\n\1"), (2, "")):
            with suppress(OSError):  # It has stopped waiting, or the log is on a full disk.
                if descriptor is not None:
                    os.write(descriptor, f"{prefix}{text}\n".encode())

    def send(self, error: Error | None = None) -> None:
        if self._pipe is None:
            return
        if error:
            with suppress(OSError):  # It has stopped waiting.
                os.write(self._pipe, b"\0" + json.dumps(frames.describe_error(error)).encode())
        os.close(self._pipe)
        self._pipe = None


def _reset_inherited_limits(report: _Report) -> None:
    """Undo the starting command's limits and priority, or every container would inherit them."""
    step = batch.current_step()
    if kept := inheritance.reset(step.task_pid() if step else None, is_confined=step is not None):
        report.warn(
            f"the new agent cannot undo {', '.join(kept)}, which its containers will inherit; "
            "to be rid of that, run `asynccontainer agent stop` and start it from another shell"
        )


def main() -> None:
    """Detach from the starter, and serve as a background agent."""
    if len(sys.argv) != 2:
        sys.exit("clients start this module themselves; run `asynccontainer agent` instead")
    # The starter reaps this process, so that the agent is never its zombie.
    if os.fork():
        os._exit(0)
    gate, report = os.dup(0), _Report()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        _reset_inherited_limits(report)
        from asynccontainer.agent.main import run_in_background

        run_in_background(json.loads(sys.argv[1]), report.send, gate)
    except Error as error:
        report.send(error)
        sys.exit(str(error))
    except Exception as error:
        report.send(Error(f"the agent failed with {error!r:.200}; see agent.log in --state-dir"))
        raise


if __name__ == "__main__":
    main()
