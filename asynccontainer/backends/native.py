"""The native backend: a container that our own isolators describe and our own init builds."""

from asynccontainer.backends.base import Backend
from asynccontainer.errors import SpecError
from asynccontainer.isolators import Workload
from asynccontainer.isolators.filesystem import FilesystemIsolator
from asynccontainer.runtime.plan import LaunchPlan


class NativeBackend(Backend):
    """The backend that every isolator serves."""

    name = "native"
    uses_image_store = True
    recovery_seconds = 10

    async def check(self, workload: Workload) -> None:
        """Also refuse options for an isolator that is not turned on."""
        for name in workload.spec.isolators.keys() - {each.name for each in self.hooks.isolators}:
            raise SpecError(
                f"the spec has options for the isolator {name!r}, which is not turned on\n"
                "Name it in --isolation, or take its options out."
            )
        await super().check(workload)

    async def remains(self, workload: Workload) -> LaunchPlan:
        """The plan that mounts an ended container's root and volumes."""
        (isolator,) = (each for each in self.hooks.isolators if type(each) is FilesystemIsolator)
        return await isolator.remains(workload)
