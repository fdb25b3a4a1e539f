"""NVIDIA's management library, which only helper processes load."""
