"""The shims that take the place of init and of an exec's reaper beside a Docker container."""
