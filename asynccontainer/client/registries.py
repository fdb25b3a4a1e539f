"""How a client reaches registries by itself, as it does to log in and to push."""

import os
from collections.abc import Mapping

from asynccontainer.auth.principal import ROOT
from asynccontainer.errors import SettingsError
from asynccontainer.images.sources import Access
from asynccontainer.settings import sources
from asynccontainer.settings.network import read_hosts
from asynccontainer.spec.problems import Invalid


def own_access(of_engine: Mapping[str, str], explicit: Mapping[str, str]) -> Access:
    """This process's environment, and its registry settings laid over the engine's."""
    own = sources.with_config(explicit)
    try:
        insecure = read_hosts(own.get("insecure_registries", of_engine["insecure_registries"]))
    except Invalid as problem:
        raise SettingsError(f"--insecure-registries: {problem}") from None
    engines_ca = of_engine["registry_ca"] if os.access(of_engine["registry_ca"], os.R_OK) else None
    return Access(
        environment=dict(os.environ),
        principal=ROOT,  # Which here means with no other rights than this process has.
        insecure=list(insecure),
        ca_file=own.get("registry_ca", engines_ca),
    )
