"""The sandbox, and what is fetched into it."""

import asyncio
import base64
import gzip
import io
import json
import os
import subprocess
import tarfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from asynccontainer import Containerizer, Error, SpecError
from asynccontainer.auth.principal import ROOT
from asynccontainer.errors import HostError
from asynccontainer.images.sources.model import Access
from asynccontainer.images.workers.archives import SandboxTree, extract
from asynccontainer.images.workers.spawning import fetch_into
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from asynccontainer.spec.sandbox import Fetch
from tests.auth.members.conftest import team  # noqa: F401
from tests.auth.userns.conftest import site as user_site  # noqa: F401
from tests.support.agents import kill_agent
from tests.support.site import output, run, sh


def tar(*entries, compression=""):
    """Each entry is a name and its content, or a name, a type and a link's target."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content, *target in entries:
            info = tarfile.TarInfo(name)
            info.mode, info.uid = 0o4700, 77
            if target:
                info.type, info.linkname, content = content, target[0], b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def zipped(name, text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, text)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.seen.append((self.path, self.headers["Authorization"]))
        body = server.files.get(path)
        if path == "/stalls" and body is None:
            self.answer(200, b"half", {"Content-Length": 8})
            server.stalled.release()
            with suppress(ConnectionResetError):
                self.rfile.read()
            server.abandoned.release()
        elif path == "/short":
            self.answer(200, b"half", {"Content-Length": 8})
        elif isinstance(body, str):
            self.answer(302, b"", {"Location": body})
        else:
            self.answer(404 if body is None else 200, body or b"", {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.seen = {}, []
        server.stalled, server.abandoned = threading.Semaphore(0), threading.Semaphore(0)
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


async def test_files_are_fetched_and_unpacked_by_their_names(site, web):
    web.files = {
        "/a.tar.gz": tar(("d/a", b"a "), ("d/h", tarfile.LNKTYPE, "d/a"), compression="gz"),
        "/b.tbz2": tar(("/b", b"b "), ("l", tarfile.SYMTYPE, "d"), compression="bz2"),
        "/moved": "/c",
        "/c": tar(("l/c", b"c "), compression="xz"),
        "/e.zip": zipped("z/e", "e "),
        "/f.gz": gzip.compress(b"f "),
        "/kept.tar": tar(("never", b"")),
        "http://example.invalid/p": b"p ",
    }
    (site.path / "my run.gz").write_text("#!/bin/sh\necho ran")
    fetch = [
        f"http://me:p%40ss@{web.host}/a.tar.gz?sig=1",
        *(f"{web.url}/{name}" for name in ("b.tbz2", "e.zip", "f.gz")),
        {"uri": f"{web.url}/moved", "output_file": "in/c.txz"},
        {"uri": f"{web.url}/kept.tar", "extract": False},
        {"uri": f"file://{site.path}/my%20run.gz", "executable": True},
        "http://example.invalid/p",
    ]
    script = "set -e; cat d/h b d/c z/e f p; './my run.gz'; stat -c '%a %h' d/a; pwd; echo * in/*"
    async with site.engine() as engine:
        spec = parse_spec(sh(script, sandbox="/box", fetch=fetch))
        status = await engine.submit(spec, id=new_id(), environment={"HTTP_PROXY": web.url})
        assert (await engine.wait(status.id)).message is None
        assert (await output(engine, status.id)).decode().splitlines() == [
            "a b c e f p ran",
            "700 2",
            "/box",
            "a.tar.gz b b.tbz2 d e.zip f f.gz in kept.tar l my run.gz p z in/c.txz",
        ]
    assert web.seen[0] == ("/a.tar.gz?sig=1", f"Basic {base64.b64encode(b'me:p@ss').decode()}")


def test_no_archive_reaches_outside(tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    up, to_outside = ("up", tarfile.SYMTYPE, ".."), ("l", tarfile.SYMTYPE, str(outside))
    cases = [
        ("a.tar", tar(("../outside", b"x")), "leads out"),
        ("a.zip", zipped("../outside", "x"), "leads out"),
        ("a.tar", tar(("h", tarfile.LNKTYPE, "../outside")), "leads out"),
        ("a.tar", tar(("h", tarfile.LNKTYPE, str(outside))), "No such file"),
        ("a.tar", tar(up, ("h", tarfile.LNKTYPE, "up/outside")), "No such file"),
        ("a.tar", tar(("null", tarfile.CHRTYPE, "")), "a device"),
        ("a.tgz", tar(("a", b"x"), compression="gz")[:-4], "damaged"),
        ("a.zip", b"<html>", "damaged"),
        ("a.gz", b"<html>", "damaged"),
        ("a.tar", tar(up, ("up/outside", b"x")), None),
        ("a.tar", tar(to_outside, ("h", tarfile.LNKTYPE, "l"), ("l", b"x"), ("h", b"x")), None),
        ("a.tar", tar(("l", tarfile.SYMTYPE, str(tmp_path)), ("l/outside", b"x")), None),
    ]
    for number, (name, data, cause) in enumerate(cases):
        (box := tmp_path / str(number)).mkdir()
        (box / name).write_bytes(data)
        root = os.open(box, os.O_PATH)
        if cause:
            with pytest.raises(Error, match=cause):
                extract(SandboxTree(root), name)
        else:
            extract(SandboxTree(root), name)
        os.close(root)
        assert (outside.read_text(), outside.stat().st_nlink) == ("mine", 1)


THREE = tar(("a", b"1"), ("b", b"2"), ("c", b"3"))


def zip_that_hides_an_entry():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in "ab":
            archive.writestr(name, name)
    data = bytearray(buffer.getvalue())
    data[data.index(b"PK\x01\x02") + 32] = 200  # The length of the first entry's comment.
    return bytes(data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("header.tar", THREE[:1024] + b"X" + THREE[1025:]),
        ("header.tgz", gzip.compress(THREE[:1024] + b"X" + THREE[1025:])),
        ("zeroed.tar", THREE[:1024] + bytes(512) + THREE[1536:]),
        ("in-a-header.tar", THREE[:1100]),
        ("between-entries.tar", THREE[:1024]),
        ("empty.tar", b""),
        ("directory.zip", zip_that_hides_an_entry()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_archive_that_would_lose_entries_fails_the_launch(site, name, data):
    (site.path / name).write_bytes(data)
    async with site.engine() as engine:
        status = (await run(engine, sh(":", sandbox="/box", fetch=[str(site.path / name)]))).status
    assert status.reason == "launch_failed"
    assert "it is damaged" in status.message


def test_a_sparse_file_is_unpacked_whole(tmp_path):
    with open(tmp_path / "holes", "wb") as file:
        file.seek(3 << 20)
        file.write(b"middle")
        file.truncate(5 << 20)
    (box := tmp_path / "box").mkdir()
    subprocess.run(["tar", "-cSf", box / "a.tar", "-C", tmp_path, "holes"], check=True)
    root = os.open(box, os.O_PATH)
    extract(SandboxTree(root), "a.tar")
    os.close(root)
    assert (box / "holes").read_bytes() == (tmp_path / "holes").read_bytes()


async def test_a_server_that_breaks_off_is_a_passing_fault(site, web):
    with pytest.raises(HostError, match="cut short") as failure:
        await fetch_into(site.path, [Fetch(f"{web.url}/short?secret")], Access(principal=ROOT))
    assert "secret" not in str(failure.value)


async def test_a_failure_names_the_address_without_its_secrets(site, web):
    async with site.engine() as engine:
        for server, cause in [(web.host, "404"), ("127.0.0.1:1", "cannot reach")]:
            uri = f"http://me:secret@{server}/missing?secret"
            status = (await run(engine, sh(":", sandbox="/box", fetch=[uri]))).status
            assert status.reason == "launch_failed"
            assert f"cannot fetch 'http://{server}/missing'" in status.message
            assert cause in status.message
            assert "secret" not in status.message
    with pytest.raises(Error, match="said nothing"):
        await fetch_into(
            site.path, [Fetch(f"{web.url}/stalls")], Access(principal=ROOT, silence=0.1)
        )


def test_a_stop_ends_a_fetch_and_a_crash_starts_it_again(site, web):
    agent = site.start_agent()
    for name in ("stopped", "crashed"):
        spec = sh("ls; cat stalls", name=name, sandbox="/box", fetch=[f"{web.url}/stalls"])
        launching = site.popen("launch", site.spec_file(spec))
        assert web.stalled.acquire(timeout=60)
        launching.kill()
        if name == "stopped":
            assert site.cli("stop", name).returncode == 0
        else:
            kill_agent(site, agent)
        assert web.abandoned.acquire(timeout=60)
    web.files["/stalls"] = b"whole"
    site.start_agent()
    site.cli("wait", "crashed")
    assert site.cli("logs", "crashed").stdout == "stalls\nwhole"


async def test_a_sandbox_lasts_and_its_volumes_stay_inside_it(site):
    (site.path / "conf").write_text("conf\n")
    (site.path / "a.tar").write_bytes(tar(("out", tarfile.SYMTYPE, "/etc")))
    volumes = [
        {"source": "conf", "target": "/etc/conf", "read_only": True},
        {"source": "new/data", "target": "/data"},
        {"source": "out", "target": "/out"},
    ]
    script = "ls /out; cat /etc/conf >> /data/log; echo no > /etc/conf; [ -e ok ] || ! : > ok"
    fetch = [site.path / "conf", site.path / "a.tar"]
    spec = sh(script, sandbox="/box", sandbox_volumes=volumes, fetch=fetch, restart="on-failure:1")
    async with Containerizer(**site.settings) as engine:
        box = await engine.launch(spec)
        status = await box.wait()
        assert (status.exit_code, status.restarts) == (0, 1)
        assert [chunk async for chunk in box.logs() if chunk.stream == "stdout"] == []
        for path in ("new/data/log", "/data/log"):
            assert await box.read_file(path) == b"conf\nconf\n"


def check_is_the_users(cli, archive):
    archive.write_bytes(tar(("d/a", b"a")))
    script = "set -e; echo b >> d/a; touch new d/new /v/new; stat -c %u . d/a"
    volumes = [{"source": "v", "target": "/v"}]
    spec = sh(script, name="box", user="1234", sandbox="/box", sandbox_volumes=volumes)
    done = cli("launch", "-", input=json.dumps(spec | {"fetch": [str(archive)]}))
    assert (done.returncode, done.stdout.split()) == (0, ["1234"] * 2), done.stderr
    done = cli("cp", "box:/box/d/a", str(archive.parent / "copy"))
    assert (archive.parent / "copy").read_text() == "ab\n", done.stderr
    assert cli("rm", "box").returncode == 0


def test_it_belongs_to_the_containers_user(site):
    check_is_the_users(site.cli, site.path / "a.tar")


def test_it_does_so_without_root(user_site):  # noqa: F811
    check_is_the_users(user_site.cli, user_site.path / "a.tar")


def test_a_member_fetches_with_its_own_rights(team, web):  # noqa: F811
    team.serve()
    for person in (team.alice, team.carol):
        check_is_the_users(person.cli, person.path / "a.tar")
    (secret := team.path / "secret").touch(0o600)
    web.files["/a.zip"] = zipped("a", "")
    for uri, cause in [(secret, "Permission denied"), ("/proc/self/fd/3/a", "cannot fetch")]:
        spec = sh(":", sandbox="/box", fetch=[f"{web.url}/a.zip", str(uri)])
        done = team.alice.cli("launch", "--rm", "-", input=json.dumps(spec))
        assert cause in done.stderr
        assert str(uri) in done.stderr


async def test_argv0_is_for_the_command_alone_and_stop_grace_for_stops_that_name_none(site):
    deaf = "trap '' TERM; echo $0; exec sleep 600"
    async with Containerizer(**site.settings) as engine:
        slow = await engine.launch(sh(deaf, argv0="other", stop_grace="1h"))
        timed = await engine.launch(sh("sleep 600", stop_grace=0, timeout=0.01))
        async for chunk in slow.logs(follow=True):
            assert chunk.data == b"other\n"
            break
        assert (await slow.exec(["/bin/sh", "-c", "echo $0"])).stdout == b"/bin/sh\n"
        polite = await engine.launch(sh("sleep 600", stop_grace=0))
        ends = await asyncio.gather(slow.stop(0.01), timed.wait(), polite.stop())
        assert [each.signal for each in ends] == [9] * 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sandbox": None, "fetch": ["/a"]}, "needs a sandbox"),
        ({"fetch": ["ftp://me:secret@host/a"]}, "use http, https"),
        ({"fetch": ["http://me:secret@host:x/a"]}, "no valid address"),
        ({"fetch": ["http://me:secret@host/"]}, "names no file"),
        ({"fetch": [{"uri": "/a", "output_file": "../a"}]}, "relative path"),
        ({"sandbox_volumes": [{"source": "/a", "target": "/a"}]}, "relative path"),
        ({"tmpfs": ["/box"]}, "used twice"),
        ({"network": "host", "ports": [{"container": 80, "env": ["P"]}]}, "bridge"),
    ],
)
def test_refusals(fields, cause):
    with pytest.raises(SpecError, match=cause) as refusal:
        parse_spec(sh(":", **{"sandbox": "/box"} | fields))
    assert "secret" not in str(refusal.value)
