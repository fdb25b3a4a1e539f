"""Logging in and pushing, which reach a registry from threads of the caller's process."""

import os
import socket
import threading

import anyio.to_thread

from asynccontainer.api.session import Session
from asynccontainer.api.transfers import transfer
from asynccontainer.client.registries import own_access
from asynccontainer.errors import Error
from asynccontainer.images import push as pushing
from asynccontainer.images.export import ImageExport
from asynccontainer.images.login import log_in, log_out, read_registry


async def login(session: Session, registry: str | None, username: str, password: str) -> None:
    """Check credentials with a registry, and store them."""
    name = read_registry(registry)
    with session.calling() as service:
        access = own_access(await service.registry_settings(), session.explicit)
        await anyio.to_thread.run_sync(
            log_in, name, username, password, access, abandon_on_cancel=True
        )


async def logout(registry: str | None) -> bool:
    """Erase a registry's credentials, and say whether there were any."""
    name, environment = read_registry(registry), dict(os.environ)
    return await anyio.to_thread.run_sync(log_out, name, environment, abandon_on_cancel=True)


async def push(session: Session, image: str) -> str:
    """Push a stored image, and give its manifest's digest."""
    reference, is_over = pushing.to_push(image), threading.Event()
    with session.calling() as service:
        access = own_access(await service.registry_settings(), session.explicit)
        stored = await service.images()

    def check_wanted(_layers: object) -> None:
        if is_over.is_set():
            raise Error("the push has been cancelled")

    def work(worker: socket.socket) -> str:
        with ImageExport(worker) as export:
            return pushing.push(export, reference, stored, access, check_wanted)

    try:
        return await transfer(session, lambda service: service.export_images([image]), work)
    finally:
        is_over.set()
