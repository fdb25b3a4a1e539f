"""The Docker containerizer. It is loaded when the first container asks for it."""

from asynccontainer.backends.docker.backend import DockerIsolator

__all__ = ["DockerIsolator"]
