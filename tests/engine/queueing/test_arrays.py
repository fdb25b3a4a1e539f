"""Arrays: their members' names and turns, and that one is accepted whole or not at all."""

import subprocess
import sys

import pytest

from asynccontainer.errors import Error, LaunchError, NotFoundError, SpecError
from asynccontainer.spec import parse_spec
from tests.engine.queueing.jobs import job, states, submit_many, until
from tests.support.site import launch, output, sh


@pytest.mark.parametrize(
    ("array", "printed"),
    [
        (2, {"a-0": b"0 all\n", "a-1": b"1 all\n"}),
        ("9-10", {"a-9": b"9 all\n", "a-10": b"10 all\n"}),
        ([{"RATE": "0.1"}, {}], {"a-0": b"0 0.1\n", "a-1": b"1 all\n"}),
    ],
)
async def test_each_member_has_its_name_its_index_and_its_environment(engine, array, printed):
    spec = sh("echo $ASYNCCONTAINER_ARRAY_INDEX $RATE", name="a", array=array, env={"RATE": "all"})
    members = await submit_many(engine, spec)
    assert {each.name: await output(engine, each.id) for each in members} == printed
    assert {each.array for each in members} == {"a"}
    assert await engine.expand(["a", members[0].name]) == {"a": [each.id for each in members]}
    with pytest.raises(NotFoundError, match="is an array"):
        await engine.status("a")


async def test_members_take_turns_in_order_and_one_that_leaves_takes_no_place_along(engine):
    await launch(engine, job(name="first"))
    await submit_many(engine, job(name="a", array=6, array_limit=2, after=["first:ended"]))
    await engine.stop("first")
    for name in ("a-0", "a-1"):
        await until(engine, name, "running")
    waits = "waiting for its turn in the array (array_limit = 2)"
    await until(engine, "a-5", "queued", message=waits)
    await engine.remove("a-2", force=True)
    await engine.stop("a-1")
    await until(engine, "a-3", "running")
    assert await states(engine, "a-0", "a-4", "a-5") == ["running", "queued", "queued"]
    assert await engine.cancel(["a-0", "a-4", "a-5"]) == ["a-4", "a-5"]
    assert (await engine.status("a-5")).started is None


async def test_a_taken_name_or_a_refused_neighbour_leaves_no_member(engine):
    await launch(engine, job(name="a-2"))
    with pytest.raises(SpecError, match="'a-2' is taken"):
        await submit_many(engine, job(name="a", array=4))
    with pytest.raises(LaunchError):
        await submit_many(engine, job(name="b", array=4), job(3, after=["b"]))
    assert [each.name for each in await engine.containers(all=True)] == ["a-2"]
    await submit_many(engine, job(name="b", array=2, after=["a-2"]))
    with pytest.raises(SpecError, match="taken by an array"):
        await launch(engine, job(name="b"))


@pytest.mark.needs_root("it mounts a file system")
def test_an_array_that_a_full_disk_refuses_is_absent_even_after_a_crash(site):
    script = """
        ac() { "$0" -m asynccontainer "$@"; }
        start() { "$0" -m asynccontainer agent > "$ready" & agent=$!; read _ < "$ready"; }
        ready=$(realpath "$1/../ready"); mkfifo "$ready"
        mount -t tmpfs -o size=8m,mode=700 tmpfs "$1"
        start
        : > "$1/reserve"; cat /dev/zero > "$1/big"; truncate -s -64K "$1/big"
        ac launch -d "$2"; echo $?
        rm "$1/big"; ac ps -aq
        kill -9 $agent; wait $agent; start; ac ps -aq
        ac agent stop
    """
    site.state_dir.mkdir()
    spec = site.spec_file(sh("true", array=200, array_limit=1, env={"DATA": "x" * 10_000}))
    command = ["unshare", "--mount", "bash", "-c", script, sys.executable, site.state_dir, spec]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stdout.split() == ["125"], done.stderr
    assert "cannot write to" in done.stderr


async def test_a_member_never_replaces_a_container_that_has_its_id(engine):
    first, second = await submit_many(engine, job(name="a", array=2))
    for each in (first, second):
        await engine.remove(each.id, force=True)
    array, single = parse_spec(job(array=2)), parse_spec(job(name="single"))
    with pytest.raises(Error, match="cannot be used"):
        await engine.submit_many([single, array], ids=[second.id, first.id])
    await engine.submit(single, id=second.id)
    with pytest.raises(Error, match="cannot be used"):
        await engine.submit(array, id=first.id)
    assert [each.name for each in await engine.containers(all=True)] == ["single"]
