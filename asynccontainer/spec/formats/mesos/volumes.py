"""The volumes of a task or an app: paths, and the kinds that become named volumes."""

import posixpath
import re
from pathlib import PurePosixPath

from asynccontainer.spec import paths
from asynccontainer.spec.formats.mesos.job import INSTANCE, SANDBOX, Job, first_of
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.forms import TEXT, Form, choice
from asynccontainer.spec.problems import expected, show
from asynccontainer.spec.sandbox import SANDBOX_VOLUMES
from asynccontainer.spec.volume_names import is_volume_name

_HOST_PATH = paths.host_path("a file or directory on the host")
_IN_SANDBOX = TEXT.then(lambda path: posixpath.join(SANDBOX, path))
_USE_A_DIRECTORY = "use a directory of the host or of the sandbox, or a persistent volume"


def _check_name(name: str) -> str:
    if not is_volume_name(name):
        raise expected("a volume's name: 2 to 255 letters, digits, _, . or -", name)
    return name


_NAME = TEXT.then(_check_name)


def read_app_volumes(container: Message, job: Job) -> None:
    """Read an app's `volumes`. Persistent ones come first, since others may refer to them."""
    volumes = container.children("volumes")
    for volume in sorted(volumes, key=lambda each: not each.has("persistent")):
        volume.refuse("secret", "there is no secret store, so mount the file by its hostPath")
        mount = _read_mount(volume, "containerPath")
        if volume.has("persistent"):
            for key in ("hostPath", "external"):
                volume.refuse(key, 'beside "persistent" it is a second source, so keep one')
            persistent = volume.child("persistent")
            persistent.skip("type")
            persistent.ignore("size", "maxSize", "profileName", "constraints")
            path = posixpath.normpath(volume.need("containerPath"))
            # No id has two underscores in a row, and the escape keeps distinct paths distinct.
            escaped = re.sub(r"[^a-zA-Z0-9_-]", lambda found: f".{ord(found[0]):x}.", path)
            _add_persistent(job, f"{job.task_id_prefix}__{INSTANCE}_{escaped}", mount)
        elif external := volume.child("external"):
            volume.refuse("hostPath", 'beside "external" it is a second source, so keep one')
            external.get("provider", choice("dvdi"))
            external.ignore("size", "shared")
            _check_driver(external.child("options"), "dvdi/driver")
            _add_named(job, external.need("name", _NAME), mount)
        else:
            _add_path(job, volume, "hostPath", mount)


def read_task_disk(resource: Message, job: Job) -> None:
    """Read a task's resource `disk`, which is a persistent volume if it says so."""
    if not (disk := resource.child("disk")):
        return
    persistence = disk.child("persistence")
    if not persistence:
        raise disk.fault(f'without "persistence" this is not supported; {_USE_A_DIRECTORY}')
    persistence.skip("principal")
    disk.ignore("source")
    mount = _read_mount(disk.child("volume"), "container_path")
    _add_persistent(job, persistence.need("id", _NAME), mount)


def read_task_volumes(container: Message, job: Job) -> None:
    """Read a task's `volumes`."""
    has_driver = _check_driver(job.docker, "volume_driver")
    for volume in container.children("volumes"):
        volume.refuse("image", _USE_A_DIRECTORY)
        mount = _read_mount(volume, "container_path")
        if source := volume.child("source"):
            volume.refuse("host_path", 'beside "source" it is a second source, so keep one')
            _read_source(source, job, mount)
        elif has_driver and not volume.need("host_path").startswith("/"):
            _add_named(job, volume.need("host_path", _NAME), mount)
        else:
            _add_path(job, volume, "host_path", mount)


def _read_source(source: Message, job: Job, mount: dict[str, object]) -> None:
    kind = source.need("type")
    if kind not in ("HOST_PATH", "SANDBOX_PATH", "DOCKER_VOLUME"):
        raise source.fault(f"{show(kind)} is not supported; {_USE_A_DIRECTORY}", "type")
    holder = source.child(kind.lower())
    if kind == "DOCKER_VOLUME":
        _check_driver(holder, "driver")
        holder.refuse("driver_options", "a volume is a plain directory, so leave them out")
        _add_named(job, holder.need("name", _NAME), mount)
        return
    holder.get("type", choice("SELF"))
    holder.child("mount_propagation").get("mode", choice("HOST_TO_CONTAINER"))
    if holder.need("path").startswith("/") != (kind == "HOST_PATH"):
        raise holder.fault("a HOST_PATH is absolute, and a SANDBOX_PATH is relative", "path")
    _add_path(job, holder, "path", mount)


def _check_driver(holder: Message, key: str) -> bool:
    """Whether a driver is named. Any but `local` is refused, as its data would be missing."""
    driver = holder.get(key, TEXT)
    if driver and driver != "local":
        raise holder.fault(
            f"the volume driver {show(driver)} is not supported; "
            'write "local" for a volume on this host, which starts empty',
            key,
        )
    return bool(driver)


def _read_mount(volume: Message, target_key: str) -> dict[str, object]:
    target = volume.check(volume.need(target_key, _IN_SANDBOX), paths.TARGET, target_key)
    return {"target": target, "read_only": volume.need("mode", choice("RW", "RO")) == "RO"}


def _add_named(job: Job, name: str, mount: dict[str, object]) -> None:
    # Only Docker fills an empty volume from the image.
    job.fields.setdefault("volumes", []).append({"volume": name, **mount, "fill": job.is_docker})


def _add_persistent(job: Job, name: str, mount: dict[str, object]) -> None:
    job.persistent[PurePosixPath(str(mount["target"]))] = name
    job.fields.setdefault("volumes", []).append({"volume": name, **mount, "fill": False})


def _add_path(job: Job, holder: Message, key: str, mount: dict[str, object]) -> None:
    """Add a volume whose source is `key` of `holder`. A relative path is in the sandbox."""
    if holder.need(key).startswith("/"):
        source = holder.need(key, _HOST_PATH)
        job.fields.setdefault("volumes", []).append({"source": source, **mount})
        return
    first = Form(lambda path, base: first_of(SANDBOX_VOLUMES, {"source": path, **mount}), {})
    source = holder.need(key, first).source
    place = PurePosixPath(SANDBOX, source)
    if name := job.persistent.get(place):
        _add_persistent(job, name, mount)
    elif any(place.is_relative_to(each) for each in job.persistent):
        raise holder.fault("a part of a persistent volume cannot be mounted; name all of it", key)
    else:
        job.fields.setdefault("sandbox_volumes", []).append({"source": source, **mount})
