"""Telling other systems' job files from a spec. Every `launch` asks, so this imports nothing."""

MESOS, MARATHON = "Mesos task", "Marathon app"

_TASK_KEYS = ("task_id", "taskId", "agent_id", "slave_id")
_COMMAND_KEYS = ("value", "shell", "arguments")
_SPEC_KEYS = ("command", "entrypoint", "image", "rootfs")


def dialect_of(data: object) -> str | None:
    """MESOS or MARATHON for a job file, or None for a spec, which never has their keys."""
    if not isinstance(data, dict):
        return None
    command = data.get("command")
    if any(key in data for key in _TASK_KEYS):
        return MESOS
    if isinstance(data.get("executor"), dict):  # An app has one too, which is a string.
        return MESOS
    if isinstance(command, dict) and any(key in command for key in _COMMAND_KEYS):
        return MESOS
    if any(key in data for key in _SPEC_KEYS):
        return None
    if any(key in data for key in ("id", "app", "apps", "container", "instances")):
        return MARATHON
    return None
