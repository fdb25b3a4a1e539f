"""Caps on CPU, memory and processes, and the device filter, on cgroup v1, v2 or both."""
