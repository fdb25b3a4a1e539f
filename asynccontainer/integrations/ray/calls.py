"""The caller's side: a Ray task for each spec, and their end when the caller leaves."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

import anyio.to_thread
import ray

from asynccontainer.api.collecting import check_max_output
from asynccontainer.errors import Error, SpecError
from asynccontainer.integrations.ray.demands import (
    RayResources,
    demand_of,
    read_placement,
    read_spec,
)
from asynccontainer.integrations.ray.node import run_container
from asynccontainer.spec import Spec
from asynccontainer.status import Result
from asynccontainer.tasks import Task, open_tasks

# After this a cancelled task's worker is killed, which leaves the removal to its node's agent.
_CANCEL_SECONDS = 10

# The worker never opens a GPU, so it need not exit after a task that had one.
_TASK = ray.remote(max_calls=0)(run_container)

_Outcome = asyncio.Future[Result | Error]


class _RayTask(NamedTuple):
    """A Ray task, and its place among all that this program has submitted."""

    number: int
    reference: Any


_numbers = itertools.count()
# For each event loop: the tasks that are about to be cancelled together, and what does that.
_batches: dict[asyncio.AbstractEventLoop, tuple[dict[_Outcome, _RayTask], Task[None]]] = {}


async def run(
    spec: Spec | Mapping[str, Any],
    *,
    retries: int = 0,
    placement: Mapping[str, Any] | None = None,
    wait_for_nodes: bool = False,
    max_output: int | None = None,
) -> Result:
    """Run a container to its end on some node. It is removed afterwards, and on cancellation.

    `retries` is how often it may start again after its worker or node was lost.
    """
    jobs = [_job(spec)]
    async with aclosing(
        _outcomes(jobs, retries, placement, wait_for_nodes, max_output)
    ) as outcomes:
        _, outcome = await anext(outcomes)
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def run_many(
    specs: Iterable[Spec | Mapping[str, Any]],
    *,
    retries: int = 0,
    placement: Mapping[str, Any] | None = None,
    wait_for_nodes: bool = False,
    max_output: int | None = None,
) -> AsyncGenerator[tuple[int, Result | Error], None]:
    """Run many containers, and yield each one's index in `specs` and its outcome as it ends.

    An outcome is a result, or the error that `run` would raise.
    Every spec is checked before any starts. Closing the iterator ends those that are left.
    """
    if isinstance(specs, Mapping | str | bytes) or not isinstance(specs, Iterable):
        raise SpecError("run_many takes a list of specs; for one spec, use run")
    jobs = []
    for index, spec in enumerate(specs):
        try:
            jobs.append(_job(spec))
        except SpecError as error:
            raise SpecError(f"specs[{index}]: {error}") from None
    return _outcomes(jobs, retries, placement, wait_for_nodes, max_output)


def _job(data: Spec | Mapping[str, Any]) -> tuple[Spec, RayResources]:
    spec = read_spec(data)
    return spec, demand_of(spec)


async def _outcomes(
    jobs: list[tuple[Spec, RayResources]],
    retries: int,
    placement: Mapping[str, Any] | None,
    wait_for_nodes: bool,
    max_output: int | None,
) -> AsyncGenerator[tuple[int, Result | Error], None]:
    check_max_output(max_output)
    tasks = await _tasks_for({demand for _, demand in jobs}, retries, placement, wait_for_nodes)
    pending: dict[_Outcome, tuple[int, _RayTask]] = {}
    finished: asyncio.Queue[_Outcome] = asyncio.Queue()
    try:
        for index, (spec, demand) in enumerate(jobs):
            reference = _submit(tasks[demand], spec, max_output)
            future = asyncio.wrap_future(reference.future())
            future.add_done_callback(finished.put_nowait)
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
            pending[future] = index, _RayTask(next(_numbers), reference)
            await asyncio.sleep(0)  # A long list would starve the caller's other tasks.
        while pending:
            future = await finished.get()
            yield pending.pop(future)[0], _outcome(future)
    finally:
        if left := {future: task for future, (_, task) in pending.items()}:
            await _end_with_others(left)


async def _tasks_for(
    demands: set[RayResources],
    retries: int,
    placement: Mapping[str, Any] | None,
    wait_for_nodes: bool,
) -> dict[RayResources, Any]:
    if type(retries) is not int or not 0 <= retries < 1 << 31:
        raise Error(f"retries must be a whole number, 0 or more, not {retries!r:.80}")
    options = read_placement(placement) | {"max_retries": retries}
    if not ray.is_initialized():
        raise Error("this program has not joined a Ray cluster; call `ray.init` first")
    if not wait_for_nodes:
        nodes = await anyio.to_thread.run_sync(ray.nodes, abandon_on_cancel=True)
        alive = [node["Resources"] for node in nodes if node["Alive"]]
        for demand in demands:
            demand.check_fits(alive)
    try:
        return {demand: _TASK.options(**demand.options(), **options) for demand in demands}
    except (TypeError, ValueError) as error:
        raise Error(f"Ray refuses this placement: {error}") from None


def _submit(task: Any, spec: Spec, max_output: int | None) -> Any:
    try:
        return task.remote(spec.to_dict(), max_output)
    except (TypeError, ValueError) as error:
        raise Error(f"Ray refuses this placement: {error}") from None


def _outcome(future: _Outcome) -> Result | Error:
    cause = future.exception()
    if cause is None:
        return future.result()
    errors = ray.exceptions
    if isinstance(cause, errors.RayTaskError):
        text = (
            f"the Ray task failed: {str(cause).strip().splitlines()[-1]}\n"
            "Check that every node has this version of 'asynccontainer[ray]'."
        )
    elif isinstance(cause, errors.WorkerCrashedError | errors.NodeDiedError):
        text = (
            "the container's Ray worker or node was lost\n"
            "If the command may run twice, give retries=1 or more."
        )
    else:
        text = f"Ray gave no result: {cause}"
    error = Error(text)
    error.__cause__ = cause
    return error


async def _end_with_others(tasks: dict[_Outcome, _RayTask]) -> None:
    """End the tasks, with those of calls that are cancelled together, so that no other starts.

    A further cancellation takes effect only once that is done.
    """
    loop = asyncio.get_running_loop()
    async with open_tasks() as group:
        if loop not in _batches or _batches[loop][1].done():
            _batches[loop] = {}, group.start(_end_batch())
        batch, ending = _batches[loop]
        batch.update(tasks)
        await ending.finish()


async def _end_batch() -> None:
    """Cancel this loop's batch, and return once the nodes have removed the containers."""
    await asyncio.sleep(0)  # The other cancelled calls get their turn first.
    running = _ask_to_end(_batches.pop(asyncio.get_running_loop())[0], force=False)
    # Ray can miss a cancellation that comes just as the task starts, so it is repeated.
    for _ in range(_CANCEL_SECONDS):
        if not running:
            return
        await asyncio.wait(running, timeout=1)
        running = _ask_to_end(running, force=False)
    for future in _ask_to_end(running, force=True):
        future.cancel()


def _ask_to_end(tasks: dict[_Outcome, _RayTask], *, force: bool) -> dict[_Outcome, _RayTask]:
    """Cancel the tasks that have not ended yet, and return them."""
    if not ray.is_initialized():
        return {}  # Ray ends the workers of a program that has left.
    running = {future: task for future, task in tasks.items() if not future.done()}
    # The last first, or those that wait would start as the others end.
    for task in sorted(running.values(), reverse=True):
        ray.cancel(task.reference, force=force)
    return running
