"""The process that fills one sandbox. Its first failure ends it."""

import codecs
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import IO
from urllib.parse import unquote_to_bytes

import msgspec
from urllib3.util import parse_url

from asynccontainer.auth.principal import ROOT, Member
from asynccontainer.errors import Error, HostError, error_for
from asynccontainer.images import disk
from asynccontainer.images.sources.model import CHUNK_SIZE, Access, Unavailable
from asynccontainer.images.sources.rights import open_regular, unreadable
from asynccontainer.images.sources.transport import Transport, basic
from asynccontainer.images.workers import messages
from asynccontainer.images.workers.archives import SandboxTree, extract
from asynccontainer.linux.attributes import die_with_parent, forbid_dumping
from asynccontainer.linux.credentials import leave_keys
from asynccontainer.linux.paths import open_plainly
from asynccontainer.spec.sandbox import Fetch, file_name, is_remote, without_credentials

# An archive's headers say how much memory it takes to read them.
_MOST_MEMORY = 1 << 30


def main(engine_pid: str) -> None:
    """Carry out one `FetchFiles`, as the user who asked for it."""
    request = messages.decode(sys.stdin.buffer.readline(), messages.FetchFiles)
    root = os.open(request.directory, os.O_RDONLY | os.O_DIRECTORY)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or hard > _MOST_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    os.umask(0o022)
    if isinstance(principal := request.access.principal, Member):
        _become(principal)
    die_with_parent()  # Only now, since a change of user resets it.
    if os.getppid() != int(engine_pid):
        sys.exit(1)
    # This process now has the member's rights and no others, so no thread needs to assume them.
    access = msgspec.structs.replace(request.access, principal=ROOT)
    answered: set[str] = set()
    for fetch in request.fetches:
        try:
            _fetch(
                SandboxTree(root), fetch, access, answered, is_members=isinstance(principal, Member)
            )
        except Exception as error:
            failed = messages.Failed.of(_explained(error))
            failed.message = f"cannot fetch {without_credentials(fetch.uri)!r}: {failed.message}"
            messages.report(failed)
            sys.exit(1)
    disk.sync_file_system(root)
    messages.report(messages.Fetched())


def _become(member: Member) -> None:
    """Change all of this process's ids, since the host's firewall may tell users apart too."""
    for encoding in ("cp437", "ascii"):  # The member may be unable to read our code.
        codecs.lookup(encoding)
    leave_keys()
    os.setgroups(member.groups)
    os.setresgid(member.gid, member.gid, member.gid)
    os.setresuid(member.uid, member.uid, member.uid)
    forbid_dumping()


def _explained(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError) and error.strerror:
        return error_for(error, error.strerror)
    # A library's own text may quote the address, and so a secret.
    return Error(f"it failed with {type(error).__name__}")


def _fetch(
    tree: SandboxTree, fetch: Fetch, access: Access, answered: set[str], is_members: bool
) -> None:
    name = file_name(fetch)
    if is_remote(fetch.uri):
        tree.write(
            name, _download(tree, fetch.uri, access, answered), 0o755 if fetch.executable else 0o644
        )
    else:
        with _open_local(fetch.uri, is_members) as file:
            tree.check_could_fit(os.fstat(file.fileno()).st_size)
            mode = os.fstat(file.fileno()).st_mode & 0o755 | (0o755 if fetch.executable else 0o600)
            tree.write(name, iter(partial(file.read, CHUNK_SIZE), b""), mode)
    if fetch.extract and not fetch.executable:
        extract(tree, name)


def _open_local(path: str, is_members: bool) -> IO[bytes]:
    try:
        if is_members:  # A member must not reach this process's open files through /proc.
            os.close(open_plainly(path, os.O_PATH))
        return open_regular(path, ROOT)
    except OSError as error:
        raise unreadable(error, str(error.strerror)) from None


def _download(tree: SandboxTree, uri: str, access: Access, answered: set[str]) -> Iterator[bytes]:
    """A file's bytes. A server in `answered` has sent a file, so its address is right."""
    url = parse_url(uri)
    headers = {}
    if url.auth:
        user, _, password = url.auth.partition(":")
        headers["Authorization"] = basic(unquote_to_bytes(f"{user}:{password}"))
    server = url.netloc or ""
    try:
        with (
            closing(Transport(server, access)) as transport,
            transport.request(url._replace(auth=None, fragment=None), headers) as response,
        ):
            if response.status != 200:
                kind = Unavailable if response.is_busy else Error
                raise kind(f"{response.url.netloc} answered with status {response.status}")
            answered.add(server)
            tree.check_could_fit(response.length or 0)
            yield from response.chunks()
    except Unavailable as error:
        if server in answered:
            raise HostError(str(error)) from None
        raise
