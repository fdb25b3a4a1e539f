"""The kernel's parameters for a container's namespaces."""

from asynccontainer.spec import Spec
from asynccontainer.spec.sysctls import PING_GROUPS

# As under Docker, any user may bind a low port, and ping without a raw socket.
_IN_OWN_NETWORK = {"net.ipv4.ip_unprivileged_port_start": "0", PING_GROUPS: "0 2147483647"}


def sysctls_of(spec: Spec) -> dict[str, str]:
    """The parameters to set, in order."""
    defaults = {} if spec.network == "host" else _IN_OWN_NETWORK
    return {
        name: text for name, text in defaults.items() if name not in spec.sysctls
    } | spec.sysctls
