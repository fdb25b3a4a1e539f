"""The processes that pull images and fill sandboxes, and how the engine talks to them."""
