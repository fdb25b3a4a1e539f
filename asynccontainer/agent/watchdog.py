"""The watchdog: a process that starts another agent when one dies with work pending.

It reads a FIFO in the state directory, whose only lasting writer is the engine, so the end of its
input is the engine's death. Until then it is a shell, which costs a launch next to nothing and
holds no module of a release that may be replaced. `watchdog_control` is the engine's end.
"""

import os
import select
import sys
import time
from contextlib import ExitStack, suppress

from asynccontainer.client.locator import Locator
from asynccontainer.client.state_directory import END, StateDirectory, open_both_ways
from asynccontainer.errors import Error
from asynccontainer.linux import inotify
from asynccontainer.linux.process import Identity, boot_id, open_process
from asynccontainer.runtime.interpreter import python_command

# The lines that the watchdog is sent, besides END: work is pending, and none is.
WATCH, REST = "watch", "rest"
# Tells an agent how many restarts in a row have led to it.
RESTARTS_VARIABLE = "WATCHDOG_RESTARTS"

MOST_RESTARTS = 20
_FIRST_SECONDS, _LONGEST_SECONDS = 0.05, 60
# After an agent that ran this long, the count starts afresh.
_STEADY_SECONDS = 10

_SCRIPT = (
    f'while read -r word; do test "$word" = {END} && exit; last=$word; done; '
    f'test "$last" = {REST} || exec "$@"'
)


def command(state: StateDirectory, restarts: int, since: float, step: Identity | None) -> list[str]:
    """The watchdog of an agent that began at `since`. It ends with the process `step`, if any."""
    numbers = [restarts, since, *((step.pid, step.start_ticks) if step else ())]
    program = python_command("agent.watchdog:restart_agent", state.path, *map(str, numbers))
    return ["/bin/sh", "-c", _SCRIPT, "asynccontainer: watchdog", *program]


def is_in_place(state: StateDirectory, fifo: int) -> bool:
    """Whether the open FIFO is still the directory's."""
    try:
        return os.path.samestat(os.fstat(fifo), os.lstat(state.watchdog))
    except OSError:
        return False


def restart_agent(path: str, restarts: str, since: str, *step: str) -> None:
    """The watchdog's program once its agent has died. Standard input is the FIFO."""
    state = StateDirectory(path)
    endings = []
    if step:
        if (pidfd := open_process(Identity(boot_id(), *map(int, step)))) is None:
            return
        endings.append(pidfd)
    first = int(restarts) if time.monotonic() - float(since) < _STEADY_SECONDS else 0
    with open_both_ways(0) as fifo:  # With a writer, it is readable only when there is a word.
        for count in range(first, MOST_RESTARTS):
            seconds = min(_FIRST_SECONDS * 2**count, _LONGEST_SECONDS)
            if not _pause(state, seconds, [fifo, *endings]):
                return
            os.environ[RESTARTS_VARIABLE] = str(count + 1)
            try:
                locator = Locator({"state_dir": path})
                if not (connection := locator.find()):
                    _log("the agent has ended with work pending; starting another")
                    connection = locator.reach()
            except Error as error:
                _log(str(error).replace("\n", " "))
            else:
                connection.close()
                return
    _log(f"giving up after {MOST_RESTARTS} restarts in a row; the next command starts an agent")


def _pause(state: StateDirectory, seconds: float, endings: list[int]) -> bool:
    """False as soon as one of `endings` is readable, or the directory is being removed."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        watchers: list[int] = []
        with suppress(OSError):  # Without inotify, a removal is seen when the pause is over.
            watchers.append(inotify.open_watcher())
            stack.callback(os.close, watchers[0])
            inotify.watch_directory(watchers[0], state.path)
        while is_in_place(state, 0) and os.path.exists(os.path.join(state.path, "state.db")):
            left = deadline - time.monotonic()
            ready, _, _ = select.select([*endings, *watchers], [], [], max(left, 0))
            if set(ready) & set(endings):
                break
            if left <= 0:
                return True
            for watcher in ready:
                inotify.read_changes(watcher)
    return False


def _log(text: str) -> None:
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} watchdog[{os.getpid()}]: {text}\n"
    with suppress(OSError):  # The log may be on a full disk.
        os.write(sys.stderr.fileno(), os.fsencode(line))
