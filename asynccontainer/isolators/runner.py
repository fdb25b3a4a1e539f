"""Calling the isolators' hooks: concurrently, in dependency order, and each with a deadline."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from asynccontainer.errors import Error, HostError, error_for
from asynccontainer.isolators import Isolator, Verdict, Workload, validation
from asynccontainer.isolators.catalog import CONTAINERIZERS, SHARED_HOOKS
from asynccontainer.tasks import Tasks, log

# The queue is serial, so a hung `admit` holds everybody up for this long.
_ADMIT_SECONDS = 2
# A container's end waits for its totals.
_USAGE_SECONDS = 2


class HookRunner:
    """`isolators` are in dependency order."""

    def __init__(self, isolators: Sequence[Isolator], tasks: Tasks) -> None:
        self.isolators = isolators
        self._tasks = tasks
        # A release may wake the queue, which must find the owner's account up to date by then.
        self.before_release: Callable[[Workload], None] = lambda workload: None
        # Gives the isolator that stands for another containerizer, which is not among `isolators`.
        self.containerizer: Callable[[str], Isolator]
        self._implementers: dict[str, list[Isolator]] = {}
        self._needs: dict[str, set[str]] = {name: set() for name in CONTAINERIZERS}
        for isolator in isolators:
            indirect = (self._needs[name] for name in isolator.requires)
            self._needs[isolator.name] = set(isolator.requires).union(*indirect)
        # Cancelled calls that have yet to return, by container. They may still take something.
        self._stragglers: dict[Workload, dict[asyncio.Future[Any], Isolator]] = {}

    def implementers(self, hook: str) -> list[Isolator]:
        if hook not in self._implementers:
            default = getattr(Isolator, hook)
            self._implementers[hook] = [
                each for each in self.isolators if getattr(type(each), hook) is not default
            ]
        return self._implementers[hook]

    def serving(self, hook: str, subject: object = None, *_rest: object) -> list[Isolator]:
        """The implementers for a call with these arguments."""
        isolators = self.implementers(hook)
        if not isinstance(subject, Workload) or subject.spec.containerizer == "native":
            return isolators
        shared = [each for each in isolators if hook in SHARED_HOOKS.get(each.name, ())]
        maker = self.containerizer(subject.spec.containerizer)
        is_its_own = getattr(type(maker), hook) is not getattr(Isolator, hook)
        return [*shared, maker] if is_its_own else shared

    async def phase(
        self, hook: str, *arguments: object, among: Sequence[Isolator] | None = None
    ) -> dict[str, Any]:
        """The results by isolator, in a fixed order. The first failure cancels the others."""
        isolators = self.serving(hook, *arguments) if among is None else among
        results = await self._run(hook, arguments, isolators, self._requires, keep_going=False)
        return {each.name: results[each.name] for each in isolators}

    async def survey(
        self, hook: str, *arguments: object, among: Sequence[Isolator] | None = None
    ) -> dict[str, Any]:
        """The results of those that did not fail."""
        isolators = self.serving(hook, *arguments) if among is None else among
        results = await self._run(hook, arguments, isolators, self._requires, keep_going=True)
        for failure in _failures(results).values():
            log.warning("%s", failure)
        ordered = {each.name: results[each.name] for each in isolators}
        return {name: answer for name, answer in ordered.items() if not isinstance(answer, Error)}

    async def undo(self, workload: Workload, *, release: bool = True) -> Error | None:
        """Clean up in reverse order, then release whatever is safe to. Gives the first failure."""
        stuck = await self._await_stragglers(workload)
        cleaners = [each for each in self.serving("cleanup", workload) if each.name not in stuck]
        failures = stuck | _failures(
            await self._run("cleanup", (workload,), cleaners, self._serves, keep_going=True)
        )
        if release and not failures:
            self.before_release(workload)
        # A GPU, say, stays reserved until the cgroup that its isolator requires is empty,
        # or another containerizer has removed the container.
        maker = workload.spec.containerizer
        releasers = [
            each
            for each in self.serving("release", workload)
            if release and not failures.keys() & {each.name, maker, *self._needs[each.name]}
        ]
        failures |= _failures(
            await self._run("release", (workload,), releasers, self._serves, keep_going=True)
        )
        return next(iter(failures.values()), None)

    def watch(self, workload: Workload, act: Callable[[Verdict], None]) -> Callable[[], None]:
        """Start every `watch`, and give the function that ends them."""

        async def watch(isolator: Isolator) -> None:
            if verdict := await _call(isolator, "watch", (workload,)):
                act(verdict)

        watchers = self.serving("watch", workload)
        calls = {self._tasks.background(watch(each)): each for each in watchers}
        return lambda: self._abandon(calls, workload)

    def _requires(self, isolator: Isolator, other: Isolator) -> bool:
        return other.name in self._needs[isolator.name]

    def _serves(self, isolator: Isolator, other: Isolator) -> bool:
        return isolator.name in self._needs[other.name]

    async def _run(
        self,
        hook: str,
        arguments: Sequence[object],
        isolators: Collection[Isolator],
        waits_for: Callable[[Isolator, Isolator], bool],
        *,
        keep_going: bool,
    ) -> dict[str, Any]:
        """With `keep_going`, a failure is given as that isolator's result."""
        now = asyncio.get_running_loop().time
        subject = arguments[0] if arguments else None
        results: dict[str, Any] = {}
        unfinished = list(isolators)
        calls: dict[asyncio.Future[Any], Isolator] = {}
        deadlines: dict[Isolator, float] = {}

        def settle(call: asyncio.Future[Any], isolator: Isolator) -> None:
            results[isolator.name] = result = _result(call, isolator, hook)
            unfinished.remove(isolator)
            if isinstance(result, Error) and not keep_going:
                raise result

        try:
            while unfinished:
                left = len(unfinished)
                for each in list(unfinished):
                    if each in deadlines or any(waits_for(each, other) for other in unfinished):
                        continue
                    call = self._tasks.begin(_call(each, hook, arguments))
                    if call.done():
                        settle(call, each)
                    else:
                        calls[call], deadlines[each] = each, now() + _allowance(each, hook)
                if len(unfinished) < left:  # Others may have waited for those.
                    continue
                patience = min(deadlines[each] for each in calls.values()) - now()
                await asyncio.wait(
                    calls,
                    timeout=None if math.isinf(patience) else patience,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for call, each in list(calls.items()):
                    if call.done() or now() >= deadlines[each]:
                        self._abandon({call: calls.pop(call)}, subject)
                        settle(call, each)
        finally:
            self._abandon(calls, subject)
        return results

    def _abandon(self, calls: Mapping[Any, Isolator], subject: object) -> None:
        for call, isolator in calls.items():
            if call.cancel() and isinstance(subject, Workload):
                self._stragglers.setdefault(subject, {})[call] = isolator

    async def _await_stragglers(self, workload: Workload) -> dict[str, Error]:
        """Name the isolators that cannot be cleaned up yet, since a call of theirs still runs."""
        calls = self._stragglers.pop(workload, {})
        if waiting := [call for call in calls if not call.done()]:
            await asyncio.wait(waiting, timeout=max(calls[call].deadline for call in waiting))
        self._abandon(calls, workload)
        return {
            isolator.name: Error(f"a hook of the {isolator.name} isolator ignores its cancellation")
            for call, isolator in calls.items()
            if not call.done()
        }

    def forget(self, workload: Workload) -> None:
        self._stragglers.pop(workload, None)


def _allowance(isolator: Isolator, hook: str) -> float:
    if hook == "provision":
        return math.inf
    most = {"admit": _ADMIT_SECONDS, "usage": _USAGE_SECONDS}.get(hook, math.inf)
    return min(isolator.deadline, most)


async def _call(isolator: Isolator, hook: str, arguments: Sequence[object]) -> Any:
    try:
        return validation.checked(isolator, hook, await getattr(isolator, hook)(*arguments))
    except SystemExit as request:  # It would stop the event loop.
        raise RuntimeError(f"it called exit({request.code!r})") from request
    finally:
        if arguments and isinstance(arguments[0], Workload):
            validation.check_stored(isolator, hook, arguments[0])


def _result(call: asyncio.Future[Any], isolator: Isolator, hook: str) -> Any:
    """What the hook gave, or the Error that stands for its failure."""
    subject = f"the {isolator.name} isolator's {hook}"
    if not call.done():
        return HostError(f"{subject} did not finish in {_allowance(isolator, hook):g} s")
    if call.cancelled():
        return Error(f"{subject} was cancelled")
    error = call.exception()
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is None or isinstance(error, Error):
        return error or call.result()
    log.debug("%s failed", subject, exc_info=error)
    cause = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    text = f"{subject} failed: {' '.join(cause.split())[:1000]}"
    return error_for(error, text) if isinstance(error, OSError) else Error(text)


def _failures(results: dict[str, Any]) -> dict[str, Error]:
    return {name: result for name, result in results.items() if isinstance(result, Error)}
