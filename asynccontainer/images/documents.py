"""An image's whole config, the JSON document whose digest is its id."""

import json
from collections.abc import Sequence
from typing import Any

from asynccontainer.images.sources import Config
from asynccontainer.images.sources.manifests import host_architecture
from asynccontainer.spec.health import HealthCheck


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


def health_fields(health: HealthCheck | bool | None) -> dict[str, Any]:
    """A spec's health check as a document has it, with its times in nanoseconds."""
    if not isinstance(health, HealthCheck):
        return {"Test": ["NONE"]}
    times = {
        "Interval": health.interval,
        "Timeout": health.timeout,
        "StartPeriod": health.start_period,
        "StartInterval": health.start_interval,
    }
    fields = {key: round(seconds * 1e9) for key, seconds in times.items() if seconds}
    return {"Test": ["CMD", *(health.command or ())], "Retries": health.retries or 0, **fields}


def reconstruct(config: Config, diff_ids: Sequence[str]) -> str:
    """A config for an image whose own was not kept, as before release 0.2."""
    fields = {key: value for key, value in execution_fields(config).items() if value}
    document = {"architecture": host_architecture(), "os": "linux", "config": fields}
    return with_diff_ids(encode(document), diff_ids)
