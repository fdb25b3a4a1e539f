"""Docker's `-v`, `--mount` and `--tmpfs`, as a spec's volumes and tmpfs folders."""

import csv
import os
import re

from asynccontainer.cli.display import output
from asynccontainer.client.state_directory import StateDirectory
from asynccontainer.errors import SpecError
from asynccontainer.settings.places import lasting_dir, usual_state_dir

_VOLUME_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]+")
# These are so anyway, or mean something only to SELinux or to Docker Desktop.
_IDLE_MODES = ("rw", "z", "Z", "cached", "delegated", "consistent", "nocopy", "rprivate")
_IDLE_TMPFS_OPTIONS = ("", "rw", "nosuid", "nodev", "defaults", "relatime")
_MOUNT_ALIASES = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
_MOUNT_KEYS = {
    "bind": ("source", "target", "readonly", "consistency"),
    "volume": ("source", "target", "readonly", "consistency", "volume-nocopy"),
    "tmpfs": ("target", "tmpfs-size", "tmpfs-mode"),
}
_TRUTH = {"1": True, "true": True, "0": False, "false": False}


class Mounts:
    """The mounts of one `run`. `state_dir` is None unless the user has chosen one."""

    def __init__(self, state_dir: str | None) -> None:
        self.volumes: list[dict[str, object]] = []
        self.tmpfs: list[dict[str, object]] = []
        # The sources that Docker would make.
        self.missing: list[str] = []
        self._state_dir = state_dir
        self._named: set[str] = set()

    def add_volume(self, text: str) -> None:
        parts = text.split(":")
        if len(parts) == 1 or (len(parts) == 2 and parts[1] in ("ro", "rw")):
            raise _anonymous("-v", text)
        if len(parts) > 3 or not all(parts):
            raise _refusal("-v", text, "expected SOURCE:TARGET[:ro]")
        source, target, *rest = parts
        modes = rest[0].split(",") if rest else []
        for mode in modes:
            if mode not in ("ro", *_IDLE_MODES):
                raise _refusal("-v", text, f"the option {mode!r} is not supported; use ro or rw")
        # The shell leaves the ~ of --volume=~/x alone.
        is_path = source.startswith(("/", ".", "~/"))
        source = _absolute(source) if is_path else self._folder_of("-v", text, source)
        self._add(source, target, "ro" in modes, may_make=True)

    def add_mount(self, text: str) -> None:
        fields = _mount_fields(text)
        kind = fields.pop("type", "volume").lower()
        if kind not in _MOUNT_KEYS:
            raise _refusal("--mount", text, "only the types bind, volume and tmpfs are supported")
        for key in fields:
            if key not in _MOUNT_KEYS[kind]:
                raise _refusal("--mount", text, f"{key!r} is not supported with type={kind}")
        source, target = fields.get("source"), fields.get("target")
        read_only = _TRUTH.get(fields.get("readonly", "0").lower())
        if not target or (kind == "bind" and not source):
            raise _refusal("--mount", text, f"add {'source' if target else 'target'}=PATH")
        if read_only is None:
            raise _refusal("--mount", text, "readonly is true or false")
        if kind == "tmpfs":
            self.tmpfs.append({key.removeprefix("tmpfs-"): each for key, each in fields.items()})
        elif not source:
            raise _anonymous("--mount", text)
        elif kind == "bind":
            self._add(_absolute(source), target, read_only, may_make=False)
        else:
            self._add(self._folder_of("--mount", text, source), target, read_only, may_make=True)

    def add_tmpfs(self, text: str) -> None:
        target, _, options = text.partition(":")
        folder: dict[str, object] = {"target": target}
        for option in options.split(","):
            key, equals, value = option.partition("=")
            if option in ("exec", "noexec"):
                folder["exec"] = option == "exec"
            elif equals and key in ("size", "mode", "uid", "gid"):
                folder[key] = value
            elif option not in _IDLE_TMPFS_OPTIONS:
                cause = f"the option {option!r} is not supported; use size, mode, uid, gid or exec"
                raise _refusal("--tmpfs", text, cause)
        self.tmpfs.append(folder)

    def make_missing(self) -> None:
        for path in self.missing:
            try:
                if path in self._named:
                    self._make_named(path)
                else:
                    os.makedirs(path, exist_ok=True)
            except OSError as error:
                raise SpecError(f"cannot make the volume {path!r}: {error.strerror}") from None

    def _make_named(self, path: str) -> None:
        volumes = os.path.dirname(path)
        if (above := os.path.dirname(volumes)) == (self._state_dir or usual_state_dir()):
            os.close(StateDirectory(above).open_gate())
        else:
            os.makedirs(above, 0o700, exist_ok=True)
        os.makedirs(volumes, 0o700, exist_ok=True)
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o777)  # For any user of a container. On the host, its parent guards it.

    def _add(self, source: str, target: str, read_only: bool, may_make: bool) -> None:
        self.volumes.append({"source": source, "target": target, "read_only": read_only})
        if may_make and not os.path.lexists(source):
            self.missing.append(source)

    def _folder_of(self, flag: str, text: str, name: str) -> str:
        if not _VOLUME_NAME.fullmatch(name):
            cause = f"{name!r} is not a volume's name; a path of the host starts with / or ./"
            raise _refusal(flag, text, cause)
        path = _named_volume(name, self._state_dir)
        self._named.add(path)
        return path


def _named_volume(name: str, state_dir: str | None) -> str:
    """A volume's directory, which must outlast a Slurm step's state and a host's /var/tmp."""
    in_state = os.path.join(state_dir or usual_state_dir(), "volumes", name)
    lasting = os.path.join(lasting_dir(), "volumes", name)
    if state_dir or in_state == lasting:
        return in_state
    if os.path.lexists(lasting):
        return lasting
    if not _can_make(lasting):
        remedy = "set XDG_STATE_HOME to a directory that lasts"
    elif os.path.lexists(in_state):  # A container may be writing to it, so we cannot move it.
        remedy = f"while no container uses it, move it to {lasting}"
    else:
        return lasting
    output.note(f"the volume {name} is in {in_state}, where hosts delete old files; {remedy}")
    return in_state


def _can_make(path: str) -> bool:
    while os.path.isabs(path) and not os.path.exists(path):
        path = os.path.dirname(path)
    return os.path.isabs(path) and os.access(path, os.W_OK)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path) if path.startswith("~/") else path)


def _mount_fields(text: str) -> dict[str, str]:
    try:
        [row] = csv.reader([text], strict=True)
    except (csv.Error, ValueError):
        raise _refusal("--mount", text, "expected KEY=VALUE fields, with commas") from None
    fields = {}
    for field in row:
        key, equals, value = field.partition("=")
        key = _MOUNT_ALIASES.get(key.lower(), key.lower())
        if not equals and key not in ("readonly", "volume-nocopy"):
            raise _refusal("--mount", text, f"expected KEY=VALUE, not {field!r}")
        fields[key] = value if equals else "true"
    return fields


def _anonymous(flag: str, text: str) -> SpecError:
    return _refusal(flag, text, "anonymous volumes are not supported; give a source or use --tmpfs")


def _refusal(flag: str, text: str, cause: str) -> SpecError:
    return SpecError(f"{flag} {text[:200]!r}: {cause}")
