"""The watchdog: a process that starts another agent when one dies with work pending.

It reads a FIFO in the state directory, whose only lasting writer is the engine, so the end of its
input is the engine's death. Until then it is a shell, which costs a launch next to nothing and
holds no module of a release that may be replaced. `watchdog_control` is the engine's end.
"""

import os
import select
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from asynccontainer.client.locator import Locator
from asynccontainer.client.state_directory import START_SECONDS, StateDirectory
from asynccontainer.errors import Error
from asynccontainer.linux import inotify
from asynccontainer.linux.process import Identity, boot_id, open_process
from asynccontainer.runtime.interpreter import python_command

# The lines that it is sent: work is pending, none is, and it is to exit.
WATCH, REST, END = "watch", "rest", "end"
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


def fifo_of(state: StateDirectory) -> str:
    return os.path.join(state.path, "agent.watchdog")


def command(state: StateDirectory, restarts: int, since: float, step: Identity | None) -> list[str]:
    """The watchdog of an agent that began at `since`. It ends with the process `step`, if any."""
    numbers = [restarts, since, *((step.pid, step.start_ticks) if step else ())]
    program = python_command("agent.watchdog:restart_agent", state.path, *map(str, numbers))
    return ["/bin/sh", "-c", _SCRIPT, "asynccontainer: watchdog", *program]


def tell(fifo: int, word: str) -> None:
    with _both_ways(fifo) as writer:  # A writer that is a reader too gets no SIGPIPE.
        os.write(writer, f"{word}\n".encode())


def end(state: StateDirectory, *, wait: bool = True) -> bool:
    """End the directory's watchdog, whoever started it. False if there was none."""
    with ExitStack() as stack:
        try:
            fifo = os.open(fifo_of(state), os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            stack.callback(os.close, fifo)
            if not stat.S_ISFIFO(os.fstat(fifo).st_mode):
                return False
            tell(fifo, END)
        except OSError:  # ENXIO, for one: nobody reads it.
            return False
        deserted = select.poll()
        deserted.register(fifo, select.POLLERR)
        if wait and not deserted.poll(START_SECONDS * 1000):
            raise Error(f"the watchdog of {state.path} has not ended; see {state.log}")
    return True


def stop_both(state: StateDirectory | None, stop_agent: Callable[[], bool]) -> bool:
    """End the watchdog and the agent, which may replace each other. False if there was neither."""
    if state is None:
        return stop_agent()
    had_watchdog = end(state)
    had_agent = stop_agent()
    while end(state):  # The agent died instead of leaving.
        stop_agent()
    return had_watchdog or had_agent


def is_in_place(state: StateDirectory, fifo: int) -> bool:
    """Whether the open FIFO is still the directory's."""
    try:
        return os.path.samestat(os.fstat(fifo), os.lstat(fifo_of(state)))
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
    with _both_ways(0) as fifo:  # With a writer, it is readable only when there is a word.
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


@contextmanager
def _both_ways(fifo: int) -> Iterator[int]:
    descriptor = os.open(f"/proc/self/fd/{fifo}", os.O_RDWR | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _log(text: str) -> None:
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} watchdog[{os.getpid()}]: {text}\n"
    with suppress(OSError):  # The log may be on a full disk.
        os.write(sys.stderr.fileno(), os.fsencode(line))
