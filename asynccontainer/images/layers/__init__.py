"""Turning a layer's blob into a directory that an overlay can mount."""

from asynccontainer.images.layers.unpacking import unpack

__all__ = ["unpack"]
