"""The caller's environment variables that may be stored, for the next engine's pull or fetch."""

from collections.abc import Mapping

# These say where credentials, certificates and helpers are, and hold none themselves.
_PLAIN = frozenset(
    (
        *("HOME", "PATH", "USER", "LOGNAME", "LANG", "NO_PROXY", "no_proxy"),
        *("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "SSL_CERT_FILE", "SSL_CERT_DIR"),
        *("XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"),
        *("DBUS_SESSION_BUS_ADDRESS", "GNUPGHOME", "PASSWORD_STORE_DIR"),
        *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"),
        *("AWS_PROFILE", "AWS_REGION", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
        "ASYNCCONTAINER_REGISTRY_CA",
    )
)
# An address with "@" has a password.
_ADDRESSES = frozenset(
    (
        *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
        *("ASYNCCONTAINER_REGISTRY_MIRRORS", "ASYNCCONTAINER_INSECURE_REGISTRIES"),
    )
)


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that are known to hold no secret, and whose text a record can hold."""
    return {
        name: value
        for name, value in environment.items()
        if (name in _PLAIN or (name in _ADDRESSES and "@" not in value)) and value.isprintable()
    }
