"""`login`, `logout` and `push`, against the real registry and a scripted one."""

import base64
import gzip
import json
import os
import random
import stat
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import pytest

from asynccontainer import Containerizer, Error
from asynccontainer.auth.principal import ROOT
from asynccontainer.images.login import log_in, log_out, read_registry
from asynccontainer.images.sources import Access
from asynccontainer.images.sources.credentials import find_credentials
from tests.cli.terminal import on_terminal
from tests.images.sources.scripted import Reply, Scripted, complaint
from tests.support.images import digest_of, file, layer, write_image
from tests.support.registry import PASSWORD, USER, Registry, skopeo_copy, write_login

PAIR = f"{USER}:{PASSWORD}".encode()
BASIC = f"Basic {base64.b64encode(PAIR).decode()}"
HELPER = """#!/bin/sh
case $1 in
store) cat >"$0.kept" ;;
get) cat "$0.kept" 2>/dev/null || { echo credentials not found in native keychain; exit 1; } ;;
erase) rm "$0.kept" ;;
esac
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    return tmp_path / "home/.docker/config.json"


class TokenRegistry:
    """Takes uploads, and gives out tokens that serve for three requests each."""

    def __init__(self):
        self.server = Scripted(script=self.answer)
        self.blobs, self.scopes, self.faults = {}, [], []
        self._upload, self._uses = b"", {}

    def answer(self, request):
        url, given = urlsplit(request.path), request.headers["Authorization"]
        if url.path == "/token":
            if given != BASIC:
                return Reply(401)
            self.scopes.append(parse_qs(url.query).get("scope"))
            self._uses[f"Bearer t{len(self.scopes)}"] = 3
            return Reply(body=json.dumps({"token": f"t{len(self.scopes)}"}).encode())
        if not self._uses.get(given):
            return Reply(
                401, headers={"WWW-Authenticate": f'Bearer realm="{self.server.url}/token"'}
            )
        self._uses[given] -= 1
        if request.method == "PATCH":
            if len(request.body) > 1 << 20 and self.faults:
                return self.faults.pop()
            self._upload = request.body
        if request.method in ("POST", "PATCH"):
            return Reply(202, headers={"Location": "/v2/app/blobs/uploads/1?_state=a%3D"})
        if request.method == "PUT" and "/manifests/" in url.path:
            self.manifest = json.loads(request.body)
        elif request.method == "PUT":
            assert parse_qs(url.query) == {"_state": ["a="], "digest": [digest_of(self._upload)]}
            self.blobs[digest_of(self._upload)] = self._upload
        elif url.path != "/v2/" and url.path.rpartition("/")[2] not in self.blobs:
            return Reply(404)
        return Reply(201 if request.method == "PUT" else 200)


@pytest.fixture
def tokens():
    registry = TokenRegistry()
    with closing(registry.server):
        yield registry


def access():
    return Access(environment=dict(os.environ), principal=ROOT)


def found(registry):
    credentials, _ = find_credentials(os.environ, registry, "app", ROOT)
    return credentials and credentials.pair


def test_a_login_is_checked_first_and_keeps_the_rest_of_the_file(config, tokens, tmp_path):
    host = tokens.server.address
    rest = {"auths": {"other.example": {"auth": "eDp5"}}, "proxies": {"default": {"a": [1.5]}}}
    config.parent.mkdir(parents=True)
    config.symlink_to(target := tmp_path / "dotfile")
    target.write_text(json.dumps(rest))
    write_login(tmp_path / "run/containers/auth.json", host, password="stale")

    with pytest.raises(Error, match="refused that user name and password"):
        log_in(host, USER, "wrong", access())
    assert json.loads(config.read_text()) == rest

    log_in(host, USER, PASSWORD, access())
    assert (found(host), tokens.scopes) == (PAIR, [None])
    assert config.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert [log_out(host, os.environ), log_out(host, os.environ)] == [True, False]
    assert (found(host), json.loads(config.read_text())) == (None, rest)

    config.write_text("{oops")
    with pytest.raises(Error, match="is malformed"):
        log_in(host, USER, PASSWORD, access())
    assert config.read_text() == "{oops"


def test_a_credential_helper_keeps_the_password_out_of_the_file(config, tokens, monkeypatch):
    host, helper = tokens.server.address, config.parent / "docker-credential-safe"
    config.parent.mkdir(parents=True)
    config.write_text('{"credsStore": "safe"}')
    with pytest.raises(Error, match=r"docker-credential-safe.* is not in PATH"):
        log_in(host, USER, PASSWORD, access())
    helper.write_text(HELPER)
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{helper.parent}:{os.environ['PATH']}")
    log_in(host, USER, PASSWORD, access())
    assert json.loads(config.read_text()) == {"credsStore": "safe", "auths": {host: {}}}
    assert found(host) == PAIR
    assert log_out(host, os.environ)
    assert found(host) is None


def test_a_registry_is_a_host_or_its_url():
    given = (None, "https://index.docker.io/v1/", "http://localhost:5000/v2/", "NVCR.io")
    assert [*map(read_registry, given)] == ["docker.io", "docker.io", "localhost:5000", "nvcr.io"]
    for text in ("", "hunter2", "a:b@host.example", "host.example/team", 5):
        with pytest.raises(Error, match="a registry is HOST"):
            read_registry(text)


async def test_a_push_rides_out_faults_and_expiring_tokens(site, config, tokens):
    large = layer(file("data", random.Random(1).randbytes(3 << 20)))
    image = write_image(site.path / "image", large, layer(file("a")), large, Cmd=["a"])
    name = f"{tokens.server.address}/app:v1"
    tokens.faults = [Reply(cut=-1, how="reset"), complaint(404, "BLOB_UPLOAD_UNKNOWN")]
    async with Containerizer(**site.settings) as engine:
        await engine.tag((await engine.pull(image.reference)).id, name)
        with pytest.raises(Error, match="does not say where to push"):
            await engine.push(image.id[7:19])
        await engine.login(tokens.server.address, username=USER, password=PASSWORD)
        await engine.push(name)
        assert tokens.faults == []
        assert ["repository:app:pull,push"] in tokens.scopes
        tars = [gzip.decompress(tokens.blobs[each["digest"]]) for each in tokens.manifest["layers"]]
        assert [*map(digest_of, tars)] == [each.diff_id for each in image.layers]
        assert tokens.manifest["config"]["digest"] == image.id

        tokens.server.requests.clear()
        await engine.push(name)
        assert tokens.server.asked("/uploads/") == []
        assert await engine.logout(tokens.server.address)
        with pytest.raises(Error, match="`asynccontainer login 127"):
            await engine.push(name)


def test_skopeo_reads_back_what_was_pushed_over_a_base_that_is_not_sent_again(site, config):
    lower, upper = layer(file("base", b"old" * 9999)), layer(file("mine", b"new", uid=7))
    base = write_image(site.path / "base", lower, Cmd=["a"])
    mine = write_image(site.path / "mine", lower, upper, Cmd=["b"])
    with Registry(site.path / "registry", tls=True, password=True) as registry:
        site.start_agent("--registry-ca", registry.ca_file)
        name = f"{registry.address}/alice/mine:v1"
        login = ("login", "-u", USER, "--password-stdin", registry.address)
        assert "refused that user name" in site.cli(*login, input="wrong\n").stderr
        assert not config.exists()
        assert site.cli(*login, input=f"{PASSWORD}\n").returncode == 0
        for each in (registry.push(f"{base.path}:latest", "team/base:v1"), mine.reference):
            assert site.cli("pull", "-q", each).returncode == 0
        assert site.cli("tag", mine.id, name).returncode == 0

        pushed = site.cli("push", name)
        assert pushed.returncode == 0, pushed.stderr
        assert f"layer {lower.diff_id[7:19]}: stored" in pushed.stderr
        assert f"layer {upper.diff_id[7:19]}: done" in pushed.stderr
        back = site.path / "back"
        flags = ("--src-tls-verify=false", f"--src-authfile={config}")
        skopeo_copy(f"docker://{name}", f"dir:{back}", *flags)

    manifest = (back / "manifest.json").read_bytes()
    assert pushed.stdout == f"{digest_of(manifest)}\n"
    assert json.loads(manifest)["config"]["digest"] == mine.id
    blobs = [(back / each["digest"][7:]).read_bytes() for each in json.loads(manifest)["layers"]]
    assert blobs[0] == lower.blob
    assert digest_of(gzip.decompress(blobs[1])) == upper.diff_id


def test_a_terminal_is_asked_and_does_not_show_the_password(site, config, tokens):
    assert "--password-stdin" in site.cli("login", tokens.server.address).stderr
    with on_terminal(site, "login", tokens.server.address) as terminal:
        terminal.expect("Username: ")
        terminal.press(f"{USER}\n".encode())
        terminal.expect("Password: ")
        terminal.press(f"{PASSWORD}\n".encode())
        assert terminal.finish() == 0
        assert b"open:" not in terminal.screen
    assert found(tokens.server.address) == PAIR
