"""Pid 1 of a container, which builds it from the plan."""
