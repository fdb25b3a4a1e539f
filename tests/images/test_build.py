"""`build`. The tests that run buildah do so only in the namespaces of `make test-build`."""

import asyncio
import json
import os
from pathlib import Path

import psutil
import pytest

from asynccontainer import Containerizer, Error
from asynccontainer.images.buildah import build_arg
from asynccontainer.images.dockerfile import Dockerfile
from tests.support.images import busybox_image
from tests.support.registry import Registry
from tests.support.site import UserSite
from tests.support.team import Team

with_buildah = pytest.mark.skipif(
    not os.environ.get("TEST_BUILDAH"), reason="`make test-build` runs it"
)

DOCKERFILE = """\
ARG BASE=absent
FROM ${BASE} AS tools
RUN cat /proc/sys/kernel/random/uuid >/stamp
FROM tools AS final
ARG WORD
COPY note /note
COPY --from=base /etc/passwd /copied
RUN echo "$WORD" >/word && chown 1000:1000 /word && rm /etc/group
USER 1000
RUN id -u >/tmp/who
HEALTHCHECK --interval=50ms CMD test -e /word
CMD ["sh", "-c", "cat /note /word /tmp/who; stat -c %u /word; ls /etc/group; cat /stamp"]
"""


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("from a\nFROM --platform=linux/amd64 b as X\ncopy --from=0 / /", None, ["b", "a"]),
        (
            "FROM a AS x\nFROM unused\nFROM X\nRUN --mount=type=bind,from=c,dst=/c ls",
            None,
            ["c", "a"],
        ),
        ("FROM a AS a\nFROM b", "a", ["a"]),
        ('ARG V=1 GIVEN\nARG N="r/a:$V"\nFROM ${N}-${GIVEN}${NO:-z}${V:+y}', None, ["r/a:1-gzy"]),
        ("FROM \\\n# note\n  a\nRUN <<'END' sqlite3\nFROM users\nEND\n", None, ["a"]),
        ("# escape=`\nFROM `\n a\nRUN rsync --from=b", None, ["a"]),
        ("FROM scratch\nCOPY a b", None, []),
        ("", None, []),
    ],
)
def test_only_the_images_that_the_target_needs_are_fetched(text, target, expected):
    assert Dockerfile(text, {"GIVEN": "g"}, target).images == expected


def test_ids_replace_images_and_never_a_stage_of_the_same_name():
    text = (
        "FROM a AS a\nFROM b\nCOPY --from=a a a\nRUN --mount=from=b,dst=b \\\n --mount=from=c b\n"
    )
    assert Dockerfile(text, {}, None).using({"a": "111", "b": "222", "c": "333"}) == (
        "FROM 111 AS a\nFROM 222\nCOPY --from=a a a\n\n"
        "RUN --mount=from=222,dst=b  --mount=from=333 b\n"
    )


def test_a_value_from_the_environment_stays_out_of_the_process_list(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    assert build_arg("TOKEN", "secret") == "--build-arg=TOKEN"
    assert build_arg("TOKEN", "other") == "--build-arg=TOKEN=other"


def test_without_buildah_the_error_names_its_package(site):
    done = site.cli("build", site.path, env=site.env | {"PATH": str(site.path)})
    assert done.returncode == 1
    assert "apt install buildah" in done.stderr


def write_context(path, dockerfile=DOCKERFILE):
    (path / "context").mkdir()
    (path / "context/Dockerfile").write_text(dockerfile)
    (path / "context/note").write_text("hello\n")
    return path / "context"


def succeed(user, *arguments, **options):
    done = user.cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["root", "rootless", "member"])
def user(request, tmp_path):
    if request.param == "root":
        yield request.getfixturevalue("site")
        return
    site = UserSite(tmp_path) if request.param == "rootless" else Team(tmp_path)
    if request.param == "member":
        site.serve()
    yield site.alice if request.param == "member" else site
    assert site.close() == []


@with_buildah
@pytest.mark.parametrize("isolation", [{}, {"BUILDAH_ISOLATION": "chroot"}], ids=["oci", "chroot"])
def test_a_dockerfile_builds_on_a_stored_image_and_the_result_runs(user, isolation):
    base = busybox_image(user.path / "base")
    succeed(user, "pull", "-q", base.reference)
    succeed(user, "tag", base.id, "base")
    context = write_context(user.path)

    def build_and_run(*flags):
        arguments = ("-t", "app", "--build-arg", "BASE=base", "--build-arg", "WORD", *flags)
        env = user.env | isolation | {"WORD": "a b"}
        id = succeed(user, "build", *arguments, context, env=env).strip()
        stored = json.loads(succeed(user, "images", "--json"))
        assert [
            each["id"] for each in stored if "docker.io/library/app:latest" in each["names"]
        ] == [id]
        return succeed(user, "run", "--rm", "--network", "none", "app").splitlines()

    *facts, stamp = build_and_run()
    assert facts == ["hello", "a b", "1000", "1000"]
    assert build_and_run()[-1] == stamp
    assert build_and_run("--no-cache")[-1] != stamp
    assert "removed your builds' cache" in user.cli("prune", "--all").stderr


@with_buildah
async def test_python_builds_from_a_registry_and_cancels_without_a_trace(site):
    base = busybox_image(site.path / "base")
    other = write_context(site.path) / "other"
    with Registry(site.path / "registry") as registry:
        name = registry.push(f"{base.path}:latest", "base:v1")
        other.write_text(
            f"FROM {name} AS good\nHEALTHCHECK --interval=50ms CMD true\nCMD sleep 600\n"
            "FROM good AS bad\nRUN echo the cause; exit 3\n"
            "FROM good\nRUN echo be''gun; sleep 987\n"
        )
        async with Containerizer(**site.settings) as engine:
            image = await engine.build(other.parent, ["a", "b"], file=other, target="good")
            assert len(image.names) == 2
            await (await engine.launch({"image": "b"})).wait_healthy()
            with pytest.raises(Error, match="the cause"):
                await engine.build(other.parent, file=other, target="bad")

            begun = asyncio.Event()

            def watch(output):
                if b"begun" in output:
                    begun.set()

            building = asyncio.create_task(engine.build(other.parent, file=other, on_output=watch))
            await begun.wait()
            ours = [each for each in psutil.Process().children() if each.name() == "unshare"]
            started = ours[0].children(recursive=True)
            building.cancel()
            await asyncio.wait([building])
            assert psutil.wait_procs(started, 10)[1] == []
            assert str(site.path) not in Path("/proc/self/mountinfo").read_text()
            assert (await engine.build(other.parent, file=other, target="good")).id == image.id
            assert list(site.state_dir.glob("build/scratch/*")) == []


@with_buildah
@pytest.mark.parametrize("user", ["root", "rootless"], indirect=True)
def test_a_killed_build_leaves_no_process_or_cgroup(user):
    base = busybox_image(user.path / "base")
    succeed(user, "pull", "-q", base.reference)
    context = write_context(user.path, f"FROM {base.id}\nRUN echo be''gun; sleep 987\n")
    before = set(Path("/sys/fs/cgroup").rglob("buildah-*"))
    building = user.popen("build", context)
    assert b"begun\n" in building.stderr
    children = psutil.Process(building.pid).children()
    (first,) = (each for each in children if each.name() in ("unshare", "buildah"))
    started = first.children(recursive=True)
    building.kill()
    assert psutil.wait_procs(started, 30)[1] == []
    assert set(Path("/sys/fs/cgroup").rglob("buildah-*")) <= before
