"""The container's network, and the files that tell it about names."""
