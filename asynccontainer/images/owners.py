"""How the owners in a writable layer relate to those that its container sees."""

import msgspec

from asynccontainer.auth.principal import Member, Principal
from asynccontainer.auth.userns import user_namespace
from asynccontainer.auth.userns.ranges import Ranges
from asynccontainer.images.chown_layers import has_single_id
from asynccontainer.spec import Spec


class Owners(msgspec.Struct, kw_only=True):
    """What turns an owner on disk into the one that the container sees."""

    # A member's id maps. Others' files have the container's ids already.
    uids: Ranges | None = None
    gids: Ranges | None = None
    # If the container has a single id, its user: every file on disk has that one owner.
    single_user: str | None = None


def owners_of(spec: Spec, principal: Principal) -> Owners:
    """The owners of the container that runs this spec."""
    namespace = principal if isinstance(principal, Member) else user_namespace()
    is_single = has_single_id(spec, principal) or (namespace is not None and namespace.is_single)
    owners = Owners(single_user=(spec.user or "") if is_single else None)
    if isinstance(principal, Member):
        owners.uids, owners.gids = principal.uids, principal.gids
    return owners
