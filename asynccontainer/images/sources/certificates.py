"""TLS: the authorities that a pull trusts, and its client certificate."""

import os
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from glob import escape, glob

from asynccontainer.auth.principal import ROOT, Member, Principal
from asynccontainer.errors import Error
from asynccontainer.images.sources.model import Access
from asynccontainer.images.sources.rights import is_file, look_as, open_regular
from asynccontainer.spec.problems import show

# A Python that came with its own OpenSSL does not know where the distribution keeps these.
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE_DIRECTORIES = ("/etc/containers/certs.d", "/etc/docker/certs.d")

# What OpenSSL looks for in a directory of authorities.
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]*"


def tls_context(registry: str, access: Access, *, verify: bool) -> ssl.SSLContext:
    """A registry's TLS context. The default one would obey this process's environment."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    hosts = [os.path.join(directory, registry) for directory in _CERTIFICATE_DIRECTORIES]
    home = access.environment.get("HOME")
    own = [os.path.join(home, ".config/containers/certs.d", registry)] if home else []
    if verify:
        _trust(context, access, own, hosts)
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    principal = access.principal
    # A key is a credential, so a member gets one of the host's only if it may read it.
    usable = [path for path in _files(hosts, "*.cert", principal) if _may_use(path, principal)]
    for path in [*_files(own, "*.cert", principal), *usable][:1]:
        with _loading(principal, path, _key_of(path)) as (certificate, key):
            # Without a password, OpenSSL would ask the terminal for one.
            context.load_cert_chain(certificate, key, password=b"")
    return context


def _trust(context: ssl.SSLContext, access: Access, own: list[str], hosts: list[str]) -> None:
    environment, principal = access.environment, access.principal
    callers = _files(own, "*.crt", principal)
    common = _files(hosts, "*.crt", ROOT)
    if access.ca_file:
        (callers if access.is_callers_ca else common).append(access.ca_file)
    if is_file(bundle := environment.get("SSL_CERT_FILE", ""), principal):
        callers.append(bundle)
    else:
        common += list(filter(os.path.isfile, _BUNDLES))[:1]
    directories = list(filter(None, environment.get("SSL_CERT_DIR", "").split(":")))
    if isinstance(principal, Member):  # OpenSSL would read a directory's files later, and as root.
        callers += [
            path
            for path in _files(directories, _HASHED_NAME, principal)
            if is_file(path, principal)
        ]
    else:
        for directory in filter(os.path.isdir, directories):
            context.load_verify_locations(capath=directory)
    for reader, paths in ((ROOT, common), (principal, callers)):
        for path in paths:
            with _loading(reader, path) as (authority,):
                context.load_verify_locations(authority)


def _files(directories: list[str], pattern: str, principal: Principal) -> list[str]:
    patterns = [f"{escape(directory)}/{pattern}" for directory in directories]
    return look_as(principal, lambda: [path for each in patterns for path in sorted(glob(each))])


def _key_of(certificate: str) -> str:
    return certificate.removesuffix("cert") + "key"


def _may_use(certificate: str, principal: Principal) -> bool:
    key = _key_of(certificate)
    return principal is ROOT or look_as(
        principal, lambda: os.access(key, os.R_OK, effective_ids=True)
    )


@contextmanager
def _loading(principal: Principal, *paths: str) -> Iterator[list[str]]:
    """Names for OpenSSL, which lead to the very files that the member could open."""
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(open_regular(path, principal)) for path in paths]
            yield [f"/proc/self/fd/{file.fileno()}" for file in files]
    except OSError as error:
        cause = "it is not in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
        raise Error(f"cannot load the certificate {show(paths[0])}: {cause}") from None
