"""Moving files between a client and a container. Both ends run the same sender and receiver."""
