"""The command line. It is started for every container, so each command loads only what it uses."""

# Installed scripts import this name, and an upgrade in place may leave them as they are.
from asynccontainer.cli.main import main

__all__ = ["main"]
