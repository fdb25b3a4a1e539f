"""The health checks of a task or an app. Only a command can be run, so others are ignored."""

from asynccontainer.spec import fields, units
from asynccontainer.spec.formats.mesos.job import Job
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.forms import BOOLEAN, TEXT

_DAY = 24 * 3600
_SECONDS = units.number(0, 365 * _DAY)
_FAILURES = units.integer(0, (1 << 31) - 1)
_SHORTEST_SECONDS = 0.1


def read_app_checks(app: Message, job: Job) -> None:
    """Read `healthChecks`, with Marathon's defaults."""
    for check in app.children("healthChecks"):
        if (protocol := check.get("protocol", TEXT, "HTTP").upper()) != "COMMAND":
            check.ignore_whole(protocol)
        elif "health" in job.fields:
            check.ignore_whole("second_COMMAND")
        else:
            # Marathon returns these with every check, whatever its protocol.
            check.skip("ignoreHttp1xx", "ipProtocol", "path", "port", "portIndex")
            job.fields["health"] = _check(
                ["/bin/sh", "-c", check.child("command").need("value")],
                delay=check.get("delaySeconds", _SECONDS, 15),
                grace=check.get("gracePeriodSeconds", _SECONDS, 300),
                interval=check.get("intervalSeconds", _SECONDS, 60),
                timeout=check.get("timeoutSeconds", _SECONDS, 20),
                failures=check.get("maxConsecutiveFailures", _FAILURES, 3),
            )


def read_task_check(task: Message, job: Job) -> None:
    """Read `health_check`, with Mesos' defaults."""
    if not (check := task.child("health_check")):
        return
    # Tasks from before Mesos 1.1 have no type.
    kind = check.get("type", TEXT, "COMMAND" if check.has("command") else "HTTP").upper()
    if kind != "COMMAND":
        check.ignore_whole(kind)
        return
    check.ignore("http", "tcp")
    job.fields["health"] = _check(
        _read_command(check.child("command")),
        delay=check.get("delay_seconds", _SECONDS, 15),
        grace=check.get("grace_period_seconds", _SECONDS, 10),
        interval=check.get("interval_seconds", _SECONDS, 10),
        timeout=check.get("timeout_seconds", _SECONDS, 20),
        failures=check.get("consecutive_failures", _FAILURES, 3),
    )


def _read_command(command: Message) -> list[str]:
    command.ignore("user", "uris", "environment")
    value, arguments = command.need("value"), command.get("arguments", fields.ARGUMENTS, ())
    if command.get("shell", BOOLEAN, True):
        command.ignore("arguments")
        return ["/bin/sh", "-c", value]
    return [value, *arguments[1:]]


def _check(
    command: list[str],
    *,
    delay: float,
    grace: float,
    interval: float,
    timeout: float,
    failures: int,
) -> dict[str, object]:
    """The spec's `health`. It has no zero, which there would stand for the image's value."""
    return {
        "command": command,
        "interval": max(interval, _SHORTEST_SECONDS),
        "timeout": max(timeout or _DAY, _SHORTEST_SECONDS),  # To Mesos, 0 is no limit.
        "retries": failures or 1,
        # The delay and the grace period both count from the start.
        "start_period": max(delay, grace, _SHORTEST_SECONDS),
    }
