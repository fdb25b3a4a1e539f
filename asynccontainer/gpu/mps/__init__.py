"""NVIDIA's Multi-Process Service."""
