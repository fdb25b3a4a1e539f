"""The sandbox: what is fetched into it, and the parts of it that are mounted elsewhere."""

import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

import msgspec

from asynccontainer.spec import paths
from asynccontainer.spec.forms import BOOLEAN, Form, list_of, plain, read_text, record
from asynccontainer.spec.problems import Invalid, expected, show

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://|(file):/", re.IGNORECASE)


def is_remote(uri: str) -> bool:
    """Whether a checked `uri` is a URL rather than a path."""
    return not uri.startswith("/")


def without_credentials(uri: str) -> str:
    """The address without its credentials and its query, which may hold a signature."""
    if not is_remote(uri):
        return uri
    return re.split("[?#]", re.sub("://[^/]*@", "://", uri), maxsplit=1)[0]


def _read_uri(value: object, base: Path | None) -> str:
    uri = read_text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not uri:
        raise expected("an address or a path", uri)
    if not (match := _SCHEME.match(uri)):
        return paths.absolute(uri, base)
    scheme = (match[1] or match[2]).lower()
    if scheme not in ("http", "https", "file"):
        raise Invalid(f"cannot fetch by {show(scheme)}; use http, https, file or a path")
    try:
        parts = urlsplit(uri)
        if scheme != "file" and parts.hostname and parts.port != 0 and uri.isprintable():
            return uri
    except ValueError:
        pass
    else:
        if scheme == "file" and parts.netloc in ("", "localhost") and parts.path:
            return paths.absolute(read_text(unquote(parts.path)), base)
    raise Invalid('this is no valid address; write "https://HOST/PATH" or "file:///PATH"')


def _read_inner_path(value: object) -> str:
    path = read_text(value)
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise expected('a relative path in the sandbox, without ".."', path)
    return os.path.normpath(path)


_INNER_PATH = plain(_read_inner_path, type="string", minLength=1)


class Fetch(msgspec.Struct, frozen=True):
    """A file to put into the sandbox. Once checked, a local `uri` is an absolute path."""

    uri: Annotated[str, Form(_read_uri, {"type": "string", "minLength": 1})]
    extract: Annotated[bool, BOOLEAN] = True
    executable: Annotated[bool, BOOLEAN] = False
    output_file: Annotated[str | None, _INNER_PATH] = None


class SandboxVolume(msgspec.Struct, frozen=True):
    """A file or directory of the sandbox, seen at another place too."""

    source: Annotated[str, _INNER_PATH]
    target: Annotated[str, paths.TARGET]
    read_only: Annotated[bool, BOOLEAN] = False


def file_name(fetch: Fetch) -> str:
    """The path in the sandbox at which a fetched file is saved."""
    path = urlsplit(fetch.uri).path if is_remote(fetch.uri) else fetch.uri
    return fetch.output_file or os.path.basename(path)


_FETCH_OBJECT = record(Fetch, hints={"value": "uri", "url": "uri", "destpath": "output_file"})


def _read_fetch(value: object, base: Path | None) -> Fetch:
    is_short = isinstance(value, str | os.PathLike)
    fetch: Fetch = _FETCH_OBJECT.read({"uri": value} if is_short else value, base)
    if file_name(fetch) in ("", ".", ".."):
        raise Invalid(f'{show(without_credentials(fetch.uri))} names no file; give "output_file"')
    return fetch


_FETCH = Form(_read_fetch, {"anyOf": [{"type": "string", "minLength": 1}, _FETCH_OBJECT.schema]})
FETCHES = list_of(_FETCH)
SANDBOX_VOLUMES = list_of(record(SandboxVolume))
