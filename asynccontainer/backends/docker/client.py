"""Docker's command, as the engine calls it. No call waits for ever."""

import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import anyio
import msgspec

from asynccontainer.errors import Error, HostError, error_for
from asynccontainer.linux.descriptors import memfd_create, pidfd_open
from asynccontainer.settings import Settings
from asynccontainer.tasks import open_tasks, wait_for_all

CALL_SECONDS = 15
_PULL_SECONDS = 6 * 3600
# These choose the daemon. A later agent with other values must still ask the same one.
_ADDRESS = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
_REMEDY = "Check that the daemon runs and that this user may use it, with `docker info`."


class _NoSuchImage(Error):
    """The daemon has answered, and has no such image."""


class DockerClient(msgspec.Struct, frozen=True):
    """Docker's command, and the environment variables that choose its daemon."""

    program: str
    address: dict[str, str]

    @classmethod
    def find(cls, settings: Settings) -> "DockerClient":
        """The client that the settings and this process's environment name."""
        if not (program := shutil.which(settings.docker)):
            raise Error(
                f"Docker's command, {settings.docker!r}, was not found\n"
                "Install Docker (on Debian and Ubuntu, docker.io), or name it with --docker."
            )
        address = {name: os.environ[name] for name in _ADDRESS if name in os.environ}
        return cls(os.path.abspath(program), address)

    @property
    def is_nvidia_wrapper(self) -> bool:
        """Whether the command is `nvidia-docker`, which takes its GPUs from `NV_GPU`."""
        return os.path.basename(self.program).startswith("nvidia-docker")

    @property
    def environment(self) -> dict[str, str]:
        """The environment to run the command in."""
        return {
            name: text for name, text in os.environ.items() if name not in _ADDRESS
        } | self.address

    async def info(self) -> dict[str, Any]:
        """What `docker info` reports."""
        info = await self.json("info")
        if problems := info.get("ServerErrors"):  # Some releases exit with 0 all the same.
            raise _failed("info", " ".join(problems))
        return info

    async def json(self, *arguments: str) -> dict[str, Any]:
        """Run the command, and decode its output as a JSON object."""
        text = await self.call(*arguments, "--format={{json .}}")
        try:
            return msgspec.json.decode(text, type=dict[str, Any])
        except msgspec.MsgspecError:
            raise Error(f"{self.program} gave no JSON; is --docker Docker's command?") from None

    async def pull(self, image: str) -> None:
        """Pull an image. That may be slow and silent, so the daemon is checked meanwhile."""
        async with open_tasks() as tasks:
            pulling = tasks.start(self.call("pull", "--quiet", image, seconds=_PULL_SECONDS))
            while not pulling.done():
                await wait_for_all([pulling], CALL_SECONDS)
                if not pulling.done():
                    await self.info()
            await pulling.wait()

    async def find_image(self, image: str) -> dict[str, Any] | None:
        """The image's description, or None if Docker does not have it."""
        try:
            return await self.json("image", "inspect", image)
        except _NoSuchImage:
            return None

    async def call(
        self,
        *arguments: str,
        seconds: float | None = None,
        environment: Mapping[str, str] | None = None,
        inherited: Sequence[int] = (),
    ) -> str:
        """Run the command, and give its output."""
        seconds = seconds or CALL_SECONDS
        # Files and not pipes, which a wrapper's child could keep open.
        with _scratch() as output, _scratch() as errors:
            try:
                process = subprocess.Popen(  # noqa: ASYNC220
                    [self.program, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    env=environment or self.environment,
                    cwd="/",
                    pass_fds=inherited,
                    start_new_session=True,
                )
            except OSError as error:
                raise error_for(error, f"cannot run {self.program}: {error.strerror}") from None
            if not await _ends_within(process, seconds):
                raise HostError(
                    f"Docker did not answer `{arguments[0]}` in {seconds:g} s\n{_REMEDY}"
                )
            answer = errors if process.returncode else output
            answer.seek(0)
            text: str = answer.read().decode(errors="replace")
        if process.returncode:
            failure = _failed(arguments[0], text or f"it exited with {process.returncode}")
            raise HostError(str(failure)) if process.returncode < 0 else failure
        return text


def _scratch() -> Any:
    return open(memfd_create("docker"), "w+b", buffering=0)


async def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        with ExitStack() as opened, anyio.move_on_after(seconds):
            opened.callback(os.close, pidfd := pidfd_open(process.pid))
            await anyio.wait_readable(pidfd)
        return process.poll() is not None
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)


def _failed(verb: str, text: str) -> Error:
    """Classify a failure by its text, since Docker's command gives all the same exit code."""
    text = " ".join(text.split())[:600]
    is_unreachable = "connect to the docker" in text.lower() or "during connect" in text
    if is_unreachable:
        return HostError(f"`docker {verb}` failed: {text}\n{_REMEDY}")
    if "no such image" in text.lower():
        return _NoSuchImage(f"`docker {verb}` failed: {text}")
    is_full = os.strerror(errno.ENOSPC).lower() in text
    return (HostError if is_full else Error)(f"`docker {verb}` failed: {text}")
