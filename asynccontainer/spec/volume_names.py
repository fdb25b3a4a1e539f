"""The names of volumes. The command line imports this on every `run`."""

import re

# Docker's rule, within the length of a file's name.
VOLUME_NAME = "[a-zA-Z0-9][a-zA-Z0-9_.-]{1,254}"


def is_volume_name(text: str) -> bool:
    """Whether a volume can have this name."""
    return re.fullmatch(VOLUME_NAME, text) is not None
