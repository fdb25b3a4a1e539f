"""Health checks: Docker's rules, what callers see, and `after: healthy`."""

import asyncio
import json
from contextlib import aclosing

import pytest

from asynccontainer import Containerizer, Error, SpecError, connect
from asynccontainer.engine.health import judge
from asynccontainer.engine.operations.pause import frozen
from asynccontainer.engine.store.record import HealthState
from asynccontainer.images.config import apply_config
from asynccontainer.images.sources.manifests import read_config
from asynccontainer.spec import parse_spec
from asynccontainer.spec.health import HealthCheck
from tests.support.agents import kill_agent
from tests.support.images import busybox_image
from tests.support.site import sh

SECOND = 10**9


def service(command="test -e /ready", *, name="db", **check):
    return sh("exec sleep 600", name=name, health={"command": command, "interval": 0.02, **check})


def after(target, name=None):
    return sh("true", name=name, after=[f"{target}:healthy"])


async def until(engine, container, condition):
    with engine._session.calling() as service:
        async with aclosing(service.changes(container.id)) as changes:
            async for status in changes:
                if condition(status):
                    return status
    pytest.fail(f"it ended first: {status}")


async def history(engine, container):
    events = engine.events(0, follow=False)
    return [(e.state, e.health) async for e in events if e.id == container.id and e.health]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ("FFF", "starting starting unhealthy"),
        ("FFPFFF", "starting starting healthy healthy healthy unhealthy"),
        ("FFFFP", "starting starting unhealthy unhealthy healthy"),
        # Lower case is within the start period, which a success ends.
        ("ffffFFF", "starting starting starting starting starting starting unhealthy"),
        ("pfff", "healthy healthy healthy unhealthy"),
    ],
)
def test_only_failures_in_a_row_after_the_start_period_count(results, expected):
    state, seen = HealthState(), []
    for result in results:
        failure = "no" if result in "fF" else None
        state = judge(state, failure, retries=3, in_start_period=result.islower())
        seen.append(state.status)
    assert seen == expected.split()


@pytest.mark.parametrize(
    ("of_image", "given", "expected"),
    [
        ({"Test": ["CMD", "a", "b c"]}, None, HealthCheck(command=("a", "b c"))),
        (
            {"test": ["CMD-SHELL", "a"], "Interval": 2 * SECOND, "Retries": 5, "Timeout": 0},
            {"retries": 1, "interval": 0, "start_period": "1m"},
            HealthCheck(command=("/bin/sh", "-c", "a"), interval=2, retries=1, start_period=60),
        ),
        ({"Test": ["NONE"]}, None, None),
        ({"Test": ["CMD", "a"]}, False, False),
        ({"Test": ["NONE"]}, {"command": ["CMD", "b"]}, HealthCheck(command=("b",))),
    ],
)
def test_the_spec_goes_over_the_images_check_field_by_field(of_image, given, expected):
    document = json.dumps({"config": {"Cmd": ["true"], "Healthcheck": of_image}}).encode()
    spec = parse_spec({"image": "app", "health": given})
    assert parse_spec(spec.to_dict()) == spec
    assert apply_config(spec, read_config(document, 0, "")[0]).health == expected


@pytest.mark.parametrize(
    "health", [True, "curl", {"interval": 1}, {"command": []}, {"command": "a", "retries": -1}]
)
def test_a_check_that_could_not_run_is_refused(health):
    with pytest.raises(SpecError, match="health"):
        parse_spec(sh("true", health=health))


async def test_health_follows_the_check_and_releases_those_that_wait(site):
    async with Containerizer(**site.settings) as engine:
        db = await engine.launch(service("cat /ready", retries=2))
        client = await engine.launch(after("db"))
        status = await until(engine, db, lambda status: status.health == "unhealthy")
        assert status.health_output.startswith("exit code 1: cat: ")
        assert "/ready" in status.message
        assert (await client.status()).message == "waiting for db to be healthy"

        await db.write_file("/ready", "")
        status = await db.wait_healthy()
        assert (status.message, status.health_output) == (None, None)
        assert (await client.wait()).exit_code == 0

        await db.exec("rm /ready")
        await db.restart(0)
        await until(engine, db, lambda status: status.health == "unhealthy")
        assert (await db.stop(0)).health is None
        seen = [health for _, health in await history(engine, db)]
        assert seen[:3] == ["starting", "unhealthy", "healthy"]
        assert seen[-2:] == ["starting", "unhealthy"]


async def test_a_wait_for_health_that_cannot_come_ends(site):
    async with Containerizer(**site.settings) as engine:
        plain = await engine.launch(sh("exec sleep 600", name="plain"))
        with pytest.raises(SpecError, match="plain has no health check"):
            await engine.launch(after("plain"))
        with pytest.raises(Error, match="plain has no health check"):
            await plain.wait_healthy()

        image = busybox_image(site.path / "image", Cmd=["sleep", "600"]).reference
        _, late = await engine.launch_many([{"image": image, "name": "new"}, after("new")])
        assert "new has no health check" in (await late.wait()).message

        db = await engine.launch(service())
        client = await engine.launch(after("db"))
        waiting = asyncio.create_task(db.wait_healthy())
        await until(engine, db, lambda status: status.health == "unhealthy")
        await db.remove(force=True)
        with pytest.raises(Error, match="db has ended"):
            await waiting
        assert (await client.wait()).reason == "cancelled"


async def test_a_check_that_hangs_floods_or_is_missing_only_fails(site):
    checks = {
        "sleep 601 & sleep 601": "timed out after 0.3 s",
        "yes": "timed out after 0.3 s: y\ny\n",
        ("/no/such",): "/no/such",
    }
    async with Containerizer(**site.settings) as engine:
        specs = [service(c, name=None, timeout=0.3, retries=1) for c in checks]
        containers = await engine.launch_many(specs)
        for container, text in zip(containers, checks.values(), strict=True):
            status = await until(engine, container, lambda status: status.health == "unhealthy")
            assert text in status.health_output
            assert len(status.health_output) < 4200
        assert sum("601" in str(each) for each in await containers[0].top()) <= 4
        assert [chunk async for chunk in containers[1].logs()] == []
        wordy = await engine.launch(service("head -c 3000000 /dev/zero; sleep 600 &"))
        assert (await wordy.wait_healthy()).state == "running"


@pytest.mark.needs_cgroup
async def test_a_pause_fails_no_check_and_holds_back_those_that_wait(site):
    async with Containerizer(**site.settings) as engine:
        db = await engine.launch(service("echo >>/count; sleep 0.05", timeout=0.6, retries=1))
        await db.wait_healthy()
        assert (await db.pause()).health == "healthy"
        client, waiting = await engine.launch(after("db")), asyncio.create_task(db.wait_healthy())
        # This one outlasts the timeout of any check that ran during the pause.
        await engine.run(sh("sleep 0.7"))
        assert ((await client.status()).state, waiting.done()) == ("queued", False)
        await db.unpause()
        assert ((await client.wait()).exit_code, (await waiting).state) == (0, "running")
        with engine._session.calling() as local:
            async with frozen(local.engine.index.get(db.id)):  # As during a commit.
                await engine.run(sh("sleep 0.7"))
        await db.exec("rm /count; until [ $(cat /count | wc -l) -ge 2 ]; do sleep 0.02; done")
        assert "unhealthy" not in dict(map(reversed, await history(engine, db)))


async def test_an_images_check_outlasts_the_agent_and_shows_in_ps(site):
    check = {"Test": ["CMD-SHELL", "echo >>/count; test ! -e /broken"], "Interval": SECOND // 50}
    image = busybox_image(site.path / "image", Cmd=["sleep", "600"], Healthcheck=check).reference
    async with Containerizer(**site.settings) as engine:
        await (await engine.launch({"image": image, "name": "db"})).wait_healthy()
    flags = ("--network", "none", "--no-healthcheck", "--name", "off")
    assert site.cli("run", "-d", *flags, image).returncode == 0
    kill_agent(site)
    assert "running (healthy)" in site.cli("ps").stdout
    for value, name in (("healthy", "db"), ("none", "off")):
        listed = json.loads(site.cli("ps", "--json", "--filter", f"health={value}").stdout)
        assert [status["name"] for status in listed] == [name]
    async with connect(**site.settings) as engine:
        db = await engine.get("db")
        await db.write_file("/broken", "")
        await until(engine, db, lambda status: status.health == "unhealthy")
        seen = [health for _, health in await history(engine, db)]
    assert seen == ["starting", "healthy", "unhealthy"]
    assert "db  running (unhealthy)" in site.cli("events", "--no-follow").stdout


async def test_a_container_with_a_check_needs_an_engine(site):
    async with site.engine() as local:
        for spec, expected in ((sh("exec sleep 600"), False), (service(), True)):
            status = await local.submit(parse_spec(spec), id=f"{expected:012}")
            await local.launched(status.id)
            assert local.engine.has_waiting_work() is expected
