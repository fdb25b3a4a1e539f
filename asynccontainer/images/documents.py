"""An image's whole config, the JSON document whose digest is its id."""

import json
from collections.abc import Sequence
from typing import Any

from asynccontainer.images.sources import Config
from asynccontainer.images.sources.manifests import host_architecture


def encode(document: dict[str, Any]) -> str:
    """A config as compact JSON."""
    return json.dumps(document, separators=(",", ":"))


def take(fields: dict[str, Any], key: str) -> Any:
    """Remove a key in every letter case, as Go would match it, and give its last value."""
    values = [fields.pop(each) for each in list(fields) if each.lower() == key.lower()]
    return values[-1] if values else None


def with_diff_ids(text: str, diff_ids: Sequence[str]) -> str:
    """The config, for these layers."""
    document = json.loads(text)
    take(document, "rootfs")
    return encode(document | {"rootfs": {"type": "layers", "diff_ids": diff_ids}})


def execution_fields(config: Config) -> dict[str, Any]:
    """What a `Config` says about its process, under the document's keys."""
    return {
        "Entrypoint": list(config.entrypoint),
        "Cmd": list(config.cmd),
        "Env": [f"{name}={value}" for name, value in config.env.items()],
        "WorkingDir": config.working_dir,
        "User": config.user,
        "StopSignal": config.stop_signal,
    }


def reconstruct(config: Config, diff_ids: Sequence[str]) -> str:
    """A config for an image whose own was not kept, as before release 0.2."""
    fields = {key: value for key, value in execution_fields(config).items() if value}
    document = {"architecture": host_architecture(), "os": "linux", "config": fields}
    return with_diff_ids(encode(document), diff_ids)
