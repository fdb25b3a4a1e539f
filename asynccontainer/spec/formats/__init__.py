"""Other systems' ways to describe a container, as specs."""
