"""What callers can have done to an existing container, one module for each."""
