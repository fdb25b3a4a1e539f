"""A state directory that a release has written opens whole in every later one."""

import json
import shutil
from contextlib import aclosing
from dataclasses import asdict

import msgspec
import pytest

from asynccontainer import Error, connect
from asynccontainer.engine.store import database
from asynccontainer.gpu.leases import records
from tests.auth.members.conftest import team as team
from tests.promises.saved_state import GPUS, STATES, restore
from tests.support.driver import MockGpu, make_driver

SAVED = sorted(STATES.iterdir())


def as_far_as(old, new):
    """Without the keys that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def assert_kept(old, new):
    assert as_far_as(old, [asdict(each) for each in new]) == old


async def output(container, stream="stdout"):
    return b"".join([chunk.data async for chunk in container.logs() if chunk.stream == stream])


def test_the_present_format_has_been_saved():
    marks = f"PRAGMA user_version = {database.VERSION};"
    assert any(marks in (directory / "state.sql").read_text() for directory in SAVED), (
        "run `python -m tests.promises.make_state RELEASE` as root"
    )


@pytest.mark.parametrize("directory", SAVED, ids=lambda directory: directory.name)
async def test_a_saved_state_opens_whole_after_a_reboot(team, directory):
    before = json.loads((directory / "reports.json").read_text())
    make_driver(team.path / "driver", gpus=[MockGpu(uuid=uuid) for uuid in GPUS])
    team.config.touch()
    restore(directory, team)
    [lease] = team.path.glob("leases/*.json")
    assert msgspec.json.decode(lease.read_bytes(), type=records.LeaseRecord).share == "1/2"

    # The agent that this starts has its other settings from the directory.
    async with connect(state_dir=team.state_dir) as engine:
        assert [each.id for each in await engine.list(all=True)] == [
            each["id"] for each in before["containers"]
        ]
        found = {each["name"]: await engine.get(each["id"]) for each in before["containers"]}
        ends = {name: await container.wait() for name, container in found.items()}
        ended = [each for each in before["containers"] if each["state"] == "terminated"]
        assert_kept(ended, [ends[each["name"]] for each in ended])
        assert {
            name: (end.reason, end.exit_code, end.restarts, await output(found[name]))
            for name, end in ends.items()
        } == {
            "ended": ("exited", 3, 0, b"out\n"),
            "failed": ("launch_failed", None, 0, b""),
            "imaged": ("exited", 0, 0, b""),
            "trained": ("exited", 0, 0, b""),
            "running": ("lost", None, 0, b"up\n"),
            "revived": ("exited", 0, 1, b"first\nagain\n"),
            "queued": ("exited", 0, 0, f"{','.join(GPUS)}\n".encode()),
            "restarting": ("exited", 1, 7, b"1\n2\n3\n4\n5\n6\n7\n8\n"),
        }
        assert await output(found["ended"], "stderr") == b"err \xff\n"
        assert [gpu.containers for gpu in await engine.gpus()] == [[], []]

        assert await found["ended"].read_file("/result") == b"result\n"
        assert await found["trained"].read_file("/model") == b"model\n"
        assert await found["imaged"].read_file("/data/kept") == b"from the image\n"
        with pytest.raises(Error, match="No such file"):
            await found["imaged"].read_file("/data/gone")

        assert_kept(before["images"], await engine.images())
        spec = {
            "image": before["images"][0]["names"][0],
            "pull": "never",
            "volumes": [f"{shutil.which('busybox')}:/busybox:ro"],
            "command": ["/busybox", "sh", "-c", "echo $FROM /data/*"],
        }
        assert (await engine.run(spec)).stdout == b"image /data/gone /data/kept\n"

        async with aclosing(engine.events(0, follow=False)) as stream:
            events = [event async for event in stream]
        assert_kept(before["events"], events[: len(before["events"])])
        numbers = [event.number for event in events]
        assert numbers == sorted(set(numbers))

    team.settings["nvidia_driver_root"] = str(team.path / "driver")
    team.serve()
    assert team.bob.cli("ps", "-a", "-q").stdout.split() == [found["trained"].id]
    report = team.cli("usage", "--json", "--by", "total", "--until", "2200-01-01")
    hours = {row["user"]: row["gpu_hours"] for row in json.loads(report.stdout)}
    assert hours["bob"] == next(row["gpu_hours"] for row in before["usage"] if row["user"] == "bob")
