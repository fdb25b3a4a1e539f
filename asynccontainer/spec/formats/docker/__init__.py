"""The flags of `docker run`, as a spec."""
