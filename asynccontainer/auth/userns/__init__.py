"""The one user namespace in which an ordinary user's launcher, containers and pulls are root."""

from asynccontainer.auth.userns.namespace import UserNamespace, id_map_key, user_namespace
from asynccontainer.auth.userns.programs import remove_any_tree, run_inside

__all__ = ["UserNamespace", "id_map_key", "remove_any_tree", "run_inside", "user_namespace"]
