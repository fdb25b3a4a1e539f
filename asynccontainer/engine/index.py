"""The containers that an engine has, and finding one by id, prefix or name."""

import os
import re
from collections.abc import Iterator
from weakref import WeakValueDictionary

from asynccontainer.auth.principal import Member
from asynccontainer.engine.container import ManagedContainer
from asynccontainer.errors import Error, NotFoundError, SpecError
from asynccontainer.spec import Spec
from asynccontainer.spec.images import names_a_path, parse_reference

_MOST_SHOWN = 10


class ContainerIndex:
    """Iterates oldest first. A `uid` is a member's, or None for root and the engine's own user."""

    def __init__(self) -> None:
        self._by_id: dict[str, ManagedContainer] = {}
        self._by_name: dict[str, dict[str, ManagedContainer]] = {}
        # Removed, but their clean-up is still being tried.
        self._leaving: WeakValueDictionary[str, ManagedContainer] = WeakValueDictionary()
        self.live: dict[str, ManagedContainer] = {}

    def __iter__(self) -> Iterator[ManagedContainer]:
        return iter(list(self._by_id.values()))

    def get(self, id: str) -> ManagedContainer | None:
        return self._by_id.get(id)

    def add(self, container: ManagedContainer) -> None:
        self._by_id[container.id] = container
        self._by_name.setdefault(container.record.name, {})[container.id] = container
        if not container.has_ended:
            self.live[container.id] = container

    def discard(self, container: ManagedContainer) -> None:
        if self._by_id.get(container.id) is container:
            del self._by_id[container.id]
            self.live.pop(container.id, None)
            if container.record.removed:
                self._leaving[container.id] = container
            namesakes = self._by_name[container.record.name]
            del namesakes[container.id]
            if not namesakes:
                del self._by_name[container.record.name]

    def check_id(self, id: str, uid: int | None) -> None:
        """Callers choose ids, so one must neither reach another's container nor shadow a name."""
        if container := self._by_id.get(id):
            is_taken = uid_of(container) != uid
        else:
            is_taken = id in self._leaving or (uid is not None and None in self._newest(id))
        if is_taken:
            raise Error(f"the id {id} cannot be used; submit again with another random one")

    def name_for(self, spec: Spec, id: str, uid: int | None = None) -> str:
        if spec.name is None:
            short = f"{_program_name(spec)}-{id[:6]}"
            return short + id[6:] if uid in self._newest(short) else short
        holder = self._newest(spec.name).get(uid)
        if holder and not holder.has_ended:
            raise SpecError(
                f"the name {spec.name!r} is taken by the {holder.state} container {holder.id}\n"
                "Stop that one, or choose another name."
            )
        return spec.name

    def find(self, ref: str, uid: int | None = None) -> ManagedContainer:
        """A member finds its own. Root finds any, and no member can redirect what root means."""

        def is_seen(container: ManagedContainer) -> bool:
            return uid is None or uid_of(container) == uid

        if (container := self._by_id.get(ref)) and is_seen(container):
            return container
        named = self._newest(ref)
        if uid in named:
            return named[uid]
        begun = (
            [container for id, container in self._by_id.items() if id.startswith(ref)]
            if ref
            else []
        )
        matches = list(filter(is_seen, dict.fromkeys([*named.values(), *begun])))
        if not matches:
            raise not_found(ref)
        if len(matches) == 1:
            return matches[0]
        if uid is None and named:
            choices = ", ".join(
                f"{container.id} of {container.record.owner}" for container in matches[:_MOST_SHOWN]
            )
            raise NotFoundError(f"{ref!r} is ambiguous; give one of the ids: {choices}")
        raise NotFoundError(f"{len(matches)} ids begin with {ref!r}; give more of the id")

    def _newest(self, name: str) -> dict[int | None, ManagedContainer]:
        """Each owner's last container of that name."""
        return {uid_of(container): container for container in self._by_name.get(name, {}).values()}


def uid_of(container: ManagedContainer) -> int | None:
    return container.record.member.uid if container.record.member else None


def is_open_to(container: ManagedContainer, member: Member | None) -> bool:
    return member is None or uid_of(container) == member.uid


def not_found(ref: str) -> NotFoundError:
    return NotFoundError(
        f"no container has the id or name {ref[:80]!r}; `asynccontainer ps -a` lists them"
    )


def _program_name(spec: Spec) -> str:
    program = next(iter((*(spec.entrypoint or ()), *(spec.command or ()))), "")
    if spec.image and names_a_path(spec.image):
        program = spec.image.split(":")[1]  # Parsing it would look at the path, with our rights.
    elif spec.image:
        program = parse_reference(spec.image).repository
    found = re.search(r"[A-Za-z0-9][A-Za-z0-9_.]{0,23}", os.path.basename(program))
    return found[0] if found else "container"
