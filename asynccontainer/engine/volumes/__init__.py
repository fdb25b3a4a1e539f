"""Named and anonymous volumes: where they lie, and which containers hold them."""
