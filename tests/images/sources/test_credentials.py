"""Tokens, passwords and where they may go."""

import base64
import json
import logging
import threading
from urllib.parse import parse_qs

import pytest

from asynccontainer.auth.principal import ROOT
from asynccontainer.images.sources.auth import parse_challenges
from asynccontainer.images.sources.credentials import find_credentials
from tests.images.sources.samples import Sample, failure_of, layers_of
from tests.images.sources.scripted import Reply, complaint
from tests.support.registry import PASSWORD, USER, write_login

PAIR = f"{USER}:{PASSWORD}".encode()
BASIC = f"Basic {base64.b64encode(PAIR).decode()}"


class Tokens:
    """Makes a registry ask for tokens, each of which is good for `blobs` blobs."""

    def __init__(self, registry, serve, accepts=lambda _: True, blobs=1000, field="token"):
        self._accepts, self._blobs, self._field = accepts, blobs, field
        self._left = {}
        self._lock = threading.Lock()
        self.server = serve(script=self._grant)
        challenge = f'Bearer realm="{self.server.url}/token?a=b",service="the registry"'
        self.demand = Reply(401, headers={"WWW-Authenticate": challenge})
        registry.script = self.check

    def _grant(self, request):
        if not self._accepts(request):
            return complaint(401, "UNAUTHORIZED", str(request.headers))
        with self._lock:
            self._left[f"Bearer {(token := f'tok{len(self._left)}')}"] = self._blobs
        return Reply(body=json.dumps({self._field: token}).encode())

    def check(self, request):
        with self._lock:
            if not self._left.get(header := request.headers["Authorization"]):
                return self.demand
            self._left[header] -= "/blobs/" in request.path
        return None


def write_config(directory, **content):
    (directory / ".docker").mkdir(exist_ok=True)
    (directory / ".docker/config.json").write_text(json.dumps(content))


def install_helper(directory, user, script):
    (directory / "docker-credential-vault").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "docker-credential-vault").chmod(0o755)
    user["PATH"] = f"{directory}:/bin"


@pytest.mark.parametrize("field", ["token", "access_token"])
def test_one_anonymous_token_serves_a_whole_pull(server, sample, serve, field):
    tokens = Tokens(server, serve, field=field)
    assert layers_of(server.image) == sample.layers
    [request] = tokens.server.requests
    assert request.headers["Authorization"] is None
    asked = parse_qs(request.path.partition("?")[2])
    assert asked == {"a": ["b"], "service": ["the registry"], "scope": ["repository:team/app:pull"]}


def test_tokens_lapse_and_blobs_redirect(serve, user, tmp_path):
    sample = Sample(12, size=10)
    registry = serve(sample)
    storage = serve(sample, lambda request: "Authorization" in request.headers and Reply(400))
    tokens = Tokens(registry, serve, lambda r: r.headers["Authorization"] == BASIC, blobs=1)

    def script(request):
        moved = Reply(307, headers={"Location": f"{storage.url}{request.path}?sig=a%2Fb%3D"})
        return tokens.check(request) or ("/blobs/" in request.path and moved)

    registry.script = script
    write_login(tmp_path / ".docker/config.json", registry.address)
    assert layers_of(registry.image, environment=user) == sample.layers
    assert [request.headers["Authorization"] for request in storage.requests] == [None] * 13
    assert all(request.path.endswith("?sig=a%2Fb%3D") for request in storage.requests)


def redirect_to(other):
    return lambda r: Reply(307, headers={"Location": other.url + r.path.replace("team", "there")})


@pytest.mark.parametrize("has_own_credentials", [False, True])
def test_a_registry_behind_a_redirect_is_answered_without_the_firsts_credentials(
    server, sample, serve, user, tmp_path, has_own_credentials
):
    other = serve(sample)
    first, second = Tokens(server, serve), Tokens(other, serve, field="access_token")
    server.script = lambda request: first.check(request) or redirect_to(other)(request)
    auths = {server.address: {"username": USER, "password": PASSWORD}}
    if has_own_credentials:
        auths[other.address] = {"username": "a", "password": "b"}
    write_config(tmp_path, auths=auths)
    second._left["Bearer tok0"] = 0  # The first registry's token, which must not arrive.
    assert layers_of(server.image, environment=user) == sample.layers
    [asked] = second.server.requests
    assert asked.headers["Authorization"] == ("Basic YTpi" if has_own_credentials else None)
    assert "repository%3Athere%2Fapp%3Apull" in asked.path
    assert {each.headers["Authorization"] for each in other.requests} == {None, "Bearer tok1"}


def test_a_refusal_behind_a_redirect_names_that_registry(server, serve, user, tmp_path):
    other = serve(script=lambda _: Reply(401, headers={"WWW-Authenticate": "Basic"}))
    server.script = redirect_to(other)
    write_login(tmp_path / ".docker/config.json", server.address)
    assert f"access to {other.address}/there/app is" in failure_of(server.image, environment=user)
    assert {request.headers["Authorization"] for request in other.requests} == {None}


def test_a_redirect_to_plain_http_gets_no_credentials(server, serve, user, tmp_path):
    other = serve(script=lambda _: Reply(401, headers={"WWW-Authenticate": "Basic"}))
    name = f"far.test:{other.port}"
    server.script = lambda _: Reply(302, headers={"Location": f"http://{name}/x?sig=hush"})
    write_login(tmp_path / ".docker/config.json", name)
    message = failure_of(server.image, environment=user)
    assert message == f"{server.address} redirects to {name}, which answered 401"
    assert [request.headers["Authorization"] for request in other.requests] == [None]


@pytest.mark.parametrize("working", ["first", "second"])
def test_an_expired_token_is_renewed_at_whichever_realm_works(server, sample, serve, working):
    second = Tokens(server, serve, lambda _: working == "second")
    first = Tokens(server, serve, lambda _: working == "first" or not first._left, blobs=1)

    def script(request):
        if not request.headers["Authorization"]:
            return first.demand
        return first.check(request) and second.check(request)

    server.script = script
    assert layers_of(server.image) == sample.layers
    assert len(second.server.requests) == (working == "second")


@pytest.mark.parametrize("order", [1, -1])
def test_dockers_session_tokens_are_never_taken_for_its_credentials(user, tmp_path, order):
    hub = "https://index.docker.io/v1/"
    keys = [hub, f"{hub}access-token", f"{hub}refresh-token", "index.docker.io"][::order]
    auths = {key: {"username": "u", "password": key} for key in keys}
    write_config(tmp_path, auths=auths)
    assert (
        find_credentials(user, "docker.io", "library/debian", ROOT)[0].pair == f"u:{hub}".encode()
    )
    write_config(tmp_path, auths={key: auths[key] for key in keys if key.endswith("token")})
    assert find_credentials(user, "docker.io", "library/debian", ROOT) == (None, [])


def test_credentials_and_tokens_are_read_in_any_letter_case(server, sample, serve, user, tmp_path):
    Tokens(server, serve, lambda r: r.headers["Authorization"] == BASIC, field="Token")
    write_config(tmp_path, Auths={server.address: {"Auth": BASIC[6:]}})
    assert layers_of(server.image, environment=user) == sample.layers
    install_helper(
        tmp_path, user, f"cat <<'.'\n{json.dumps({'username': USER, 'secret': PASSWORD})}\n."
    )
    write_config(tmp_path, credsstore="vault")
    assert layers_of(server.image, environment=user) == sample.layers


def test_a_redirect_within_the_registry_keeps_the_token(server, sample, serve):
    tokens = Tokens(server, serve)

    def script(request):
        moved = Reply(301, headers={"Location": request.path.replace("team", "renamed")})
        return tokens.check(request) or ("team" in request.path and moved)

    server.script = script
    assert layers_of(server.image) == sample.layers


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_challenge_may_stand_only_at_the_root(server, sample, serve, status):
    tokens = Tokens(server, serve)
    server.script = lambda r: tokens.check(r) and (Reply(status), tokens.demand)[r.path == "/v2/"]
    assert layers_of(server.image) == sample.layers


def test_a_busy_token_server_is_tried_again(server, sample, serve):
    tokens = Tokens(server, serve)
    grant = tokens.server.script
    tokens.server.script = lambda r: Reply(503) if len(tokens.server.requests) < 3 else grant(r)
    assert layers_of(server.image) == sample.layers


def test_an_identity_token_is_traded_for_a_token(server, sample, serve, user, tmp_path):
    tokens = Tokens(server, serve)
    write_config(tmp_path, auths={server.address: {"identitytoken": "a&b"}})
    assert layers_of(server.image, environment=user) == sample.layers
    form = parse_qs(tokens.server.requests[0].body.decode())
    assert (form["grant_type"], form["refresh_token"]) == (["refresh_token"], ["a&b"])


@pytest.mark.parametrize("refuser", ["token server", "registry", "password registry"])
def test_refused_credentials_are_never_repeated(server, serve, user, tmp_path, caplog, refuser):
    caplog.set_level(logging.DEBUG)
    tokens = Tokens(server, serve, lambda _: refuser != "token server")
    demand = {"WWW-Authenticate": "Basic"} if "password" in refuser else tokens.demand.headers
    server.script = lambda r: complaint(401, "DENIED", f"{r.headers['Authorization']}?", **demand)
    write_login(tmp_path / ".docker/config.json", server.address)
    message = failure_of(server.image, environment=user)
    assert "refused the credentials" in message
    assert len(server.requests) <= 2
    for secret in (PASSWORD, BASIC[6:], "tok0"):
        assert secret not in message + caplog.text


@pytest.mark.parametrize("body", [b"<html>", b"{}", b'{"token": "hush\\r\\nX: y"}'])
def test_a_malformed_token_is_refused(server, serve, body):
    Tokens(server, serve).server.script = lambda _: Reply(body=body)
    assert failure_of(server.image) == f"the token for {server.address} is missing or malformed"


def test_this_process_lends_no_credentials(server, serve, tmp_path, monkeypatch):
    Tokens(server, serve, lambda request: request.headers["Authorization"] == BASIC)
    write_login(file := tmp_path / ".docker/config.json", server.address)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(file))
    assert "needs credentials" in failure_of(server.image)


@pytest.mark.parametrize(
    "config", [{"credsStore": "vault"}, {"credsStore": "x", "credHelpers": {"docker.io": "vault"}}]
)
def test_a_helper_runs_with_the_users_environment(user, tmp_path, monkeypatch, config):
    monkeypatch.setenv("AGENTS", "leak")
    answer = '{"Username": "%s", "Secret": "%s"}'
    install_helper(tmp_path, user, f'printf \'{answer}\' "$1$USERS$AGENTS" "$(cat)"')
    write_config(tmp_path, auths={"https://index.docker.io/v1/": {}}, **config)
    credentials, problems = find_credentials(
        user | {"USERS": "-own"}, "docker.io", "library/debian", ROOT
    )
    assert (credentials.pair, problems) == (b"get-own:https://index.docker.io/v1/", [])


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, '"docker-credential-vault" is not in PATH'),
        ("echo hush; echo hush >&2; exit 3", "failed with status 3"),
        ("echo hush", "gave a malformed answer"),
        ("echo credentials not found in native keychain; exit 1", "needs credentials\n"),
    ],
)
def test_a_broken_helper_matters_only_to_a_private_image(
    server, sample, serve, user, tmp_path, capfd, script, words
):
    write_config(tmp_path, credsStore="vault")
    if script:
        install_helper(tmp_path, user, script)
    Tokens(server, serve)
    assert layers_of(server.image, environment=user) == sample.layers
    Tokens(server, serve, lambda _: False)
    message = failure_of(server.image, environment=user)
    assert words in message
    assert "hush" not in message + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "text", ['{"auths": hush', '{"auths": "hush"}', '{"auths": {"r.test": {"auth": "hush1"}}}']
)
def test_a_malformed_file_is_named_but_not_quoted(tmp_path, text):
    (file := tmp_path / "auth.json").write_text(text)
    found = find_credentials({"REGISTRY_AUTH_FILE": str(file)}, "r.test", "app", ROOT)
    assert found == (None, [f'"{file}" is malformed'])


@pytest.mark.parametrize(
    ("registry", "repository", "key"),
    [
        ("docker.io", "library/debian", "https://index.docker.io/v1/"),
        ("r.test", "team/app", "r.test/team"),
        ("r.test", "teammate/app", "r.test"),
        ("r.test:5000", "app", "http://R.test:5000/v2/"),
        ("r.test:6000", "app", None),
        ("other.r.test", "app", None),
    ],
)
def test_the_closest_key_gives_the_credentials(user, tmp_path, registry, repository, key):
    keys = ["https://index.docker.io/v1/", "r.test", "r.test/team", "https://r.test"]
    keys.append("http://R.test:5000/v2/")
    write_config(tmp_path, auths={key: {"username": "u", "password": key} for key in keys})
    credentials, _ = find_credentials(user, registry, repository, ROOT)
    assert (credentials and credentials.pair) == (key and f"u:{key}".encode())


def test_files_are_tried_in_order(user, tmp_path):
    files = ["chosen.json", "docker/config.json", "run/containers/auth.json"]
    files += [".config/containers/auth.json", ".docker/config.json"]
    for file in files:
        write_login(tmp_path / file, "r.test", password=file)
    chosen = {
        "REGISTRY_AUTH_FILE": f"{tmp_path}/chosen.json",
        "DOCKER_CONFIG": f"{tmp_path}/docker",
    }
    for file in files:
        assert (
            find_credentials(user | chosen, "r.test", "app", ROOT)[0].pair
            == f"{USER}:{file}".encode()
        )
        (tmp_path / file).unlink()
        chosen = dict(list(chosen.items())[1:])


def test_challenges_are_read_as_servers_write_them():
    header = r'Basic realm="a, \"b\"", BEARER Realm=https://t.test/x,scope="repository:a:pull,push"'
    assert parse_challenges(header) == {
        "basic": {"realm": 'a, "b"'},
        "bearer": {"realm": "https://t.test/x", "scope": "repository:a:pull,push"},
    }
