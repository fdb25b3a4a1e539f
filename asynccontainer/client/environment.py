"""The part of a caller's environment that pulls and volumes need. The rest is never sent."""

import os

from asynccontainer.settings import sources
from asynccontainer.settings.places import STATED_STATE_DIR

# The agent has another working directory.
_PATHS = ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "SSL_CERT_FILE")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_NAMES = frozenset(
    (
        *("HOME", "PATH", "USER", "LOGNAME", "LANG", "SSL_CERT_DIR"),
        *_PATHS,
        *_PROXIES,
        *map(str.lower, _PROXIES),
        # For the credential helpers of keyrings, `pass` and the cloud registries.
        *("DBUS_SESSION_BUS_ADDRESS", "GNUPGHOME", "GPG_TTY", "GOOGLE_APPLICATION_CREDENTIALS"),
    )
)
_PREFIXES = ("XDG_", "DOCKER_CREDENTIAL_", "PASSWORD_STORE_", "AWS_", "AZURE_", "CLOUDSDK_")


def pull_environment(explicit: dict[str, str] | None = None) -> dict[str, str]:
    """The environment variables for a pull, with the caller's registry settings among them."""
    chosen = {
        name: os.environ[name]
        for name in os.environ
        if name in _NAMES or name.startswith(_PREFIXES)
    }
    for name in _PATHS:
        if chosen.get(name):
            try:
                chosen[name] = os.path.abspath(chosen[name])
            except OSError:
                chosen[name] = os.devnull  # The working directory is gone, and the file with it.
    settings = sources.with_config(explicit or {})
    for name in settings.keys() & sources.PER_PULL:
        chosen[f"ASYNCCONTAINER_{name.upper()}"] = settings[name]
    return chosen | volume_environment(explicit) if explicit is not None else chosen


def volume_environment(explicit: dict[str, str]) -> dict[str, str]:
    """The environment variables that say where the caller's named volumes lie."""
    chosen = {"HOME": os.environ.get("HOME", "")}
    if home := os.environ.get("XDG_STATE_HOME"):
        chosen["XDG_STATE_HOME"] = home
    if state_dir := explicit.get("state_dir"):
        chosen[STATED_STATE_DIR] = state_dir
    return chosen
