"""Watching GPUs for faults and for external processes."""
