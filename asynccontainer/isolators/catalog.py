"""Where our own isolators are, by name. Each is imported only if it is turned on."""

ALWAYS_ON = {
    "host": "asynccontainer.isolators.host:HostIsolator",
    "filesystem": "asynccontainer.isolators.filesystem:FilesystemIsolator",
    "namespaces": "asynccontainer.isolators.namespaces:NamespaceIsolator",
    "cgroups": "asynccontainer.isolators.cgroups:CgroupIsolator",
    "privileges": "asynccontainer.isolators.privileges:PrivilegeIsolator",
    "network": "asynccontainer.isolators.network:NetworkIsolator",
    "process": "asynccontainer.isolators.process:ProcessIsolator",
}
OPTIONAL = {"gpu/nvidia": "asynccontainer.isolators.gpu:GpuIsolator"}

# What `containerizer` may name besides "native". Each is loaded when a container first asks for it,
# and takes the place of the isolators above for that container.
CONTAINERIZERS = {"docker": "asynccontainer.isolators.docker:DockerIsolator"}
BUILT_IN = frozenset({*ALWAYS_ON, *OPTIONAL, *CONTAINERIZERS, "open-files"})
# The hooks of those isolators that serve such containers too: the budget and the pool.
SHARED_HOOKS = {
    "cgroups": {"admit", "release"},
    "network": {"check", "admit", "release"},
    "open-files": {"admit", "isolate", "release"},
    "gpu/nvidia": {
        *("check", "admit", "release", "prepare", "isolate", "watch", "usage", "explain"),
        *("_size", "_is_withdrawn"),
    },
}
