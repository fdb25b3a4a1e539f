"""The Ray task: one container, through the agent of the node that the worker is on."""

import asyncio
import atexit
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
import ray

from asynccontainer.api import Containerizer, connect
from asynccontainer.errors import Error
from asynccontainer.status import Result

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def run_container(spec: dict[str, Any], max_output: int | None) -> Result | Error:
    """Run one container on this node. It is tied to this worker, and ends when that does.

    An error is returned, since Ray would wrap a raised one in a class of its own.
    """
    context = ray.get_runtime_context()
    try:
        if spec["resources"]["gpus"]:  # Ray looks up every kind of accelerator.
            spec = _with_gpus(spec, context.get_accelerator_ids().get("GPU", []))
        spec["labels"] = spec["labels"] | {"ray.node": context.get_node_id()}
        with _signals() as signals, _devices_of_the_node():
            if context.is_canceled():  # Python drops an interrupt that lands in a finalizer.
                raise KeyboardInterrupt
            return _client().run(spec, max_output, signals)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None  # As Ray expects of a cancelled task.
    except Error as error:
        error.add_note(f"On the Ray node {socket.gethostname()} ({context.get_node_id()}).")
        return error


def _with_gpus(spec: dict[str, Any], assigned: list[str]) -> dict[str, Any]:
    """The spec with the GPUs that Ray assigned, whose ids are already the node's own."""
    request = spec["resources"]["gpus"]
    if len(assigned) != request["count"]:
        raise Error(
            f"Ray assigned the GPUs {sorted(assigned)} to a request for {request['count']}; "
            f"set {_VISIBLE} for `ray start`, and not in a runtime_env"
        )
    gpus = request | {"devices": sorted(assigned)}
    return spec | {"resources": spec["resources"] | {"gpus": gpus}}


@cache
def _visible_to_the_node() -> str | None:
    try:
        return psutil.Process(os.getppid()).environ().get(_VISIBLE)
    except psutil.Error:
        return None


@contextmanager
def _devices_of_the_node() -> Iterator[None]:
    """Ray narrows the variable to one task's GPUs, but an agent started here serves them all."""
    of_the_task = os.environ.get(_VISIBLE)
    _set_visible(_visible_to_the_node())
    try:
        yield
    finally:
        _set_visible(of_the_task)


def _set_visible(devices: str | None) -> None:
    if devices is None:
        os.environ.pop(_VISIBLE, None)
    else:
        os.environ[_VISIBLE] = devices


@contextmanager
def _signals() -> Iterator[socket.socket]:
    """A socket that gets each signal's number, while SIGINT raises nothing.

    Ray cancels with one simulated SIGINT. That wakes no event loop by itself, and is lost if it
    comes while asyncio changes handlers.
    """
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        wakeup, handler = signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGINT)
        try:
            signal.set_wakeup_fd(writer.fileno())
            signal.signal(signal.SIGINT, lambda *_: None)
            yield reader
        finally:
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGINT, handler)


class _WorkerClient:
    """A worker's loop and session. It keeps them, since new ones cost as much as Ray's task."""

    def __init__(self) -> None:
        # With a factory it leaves the thread's own loop to the worker's other tasks.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._engine: Containerizer | None = None
        atexit.register(self._runner.close)

    def run(self, spec: dict[str, Any], max_output: int | None, signals: socket.socket) -> Result:
        return self._runner.run(self._run(spec, max_output, signals))

    async def _run(
        self, spec: dict[str, Any], max_output: int | None, signals: socket.socket
    ) -> Result:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task

        def cancel_if_interrupted() -> None:
            if signal.SIGINT in signals.recv(256):
                task.cancel()

        loop.add_reader(signals, cancel_if_interrupted)
        try:
            self._engine = self._engine or await connect().__aenter__()
            return await self._engine.run(spec, max_output=max_output)
        finally:
            loop.remove_reader(signals)


_client = cache(_WorkerClient)
