"""The one user namespace in which an ordinary user's launcher, containers and pulls are root."""

from asynccontainer.auth.userns.helpers import remove_any_tree, run_inside
from asynccontainer.auth.userns.namespace import UserNamespace, id_map_key, user_namespace

__all__ = ["UserNamespace", "id_map_key", "remove_any_tree", "run_inside", "user_namespace"]
