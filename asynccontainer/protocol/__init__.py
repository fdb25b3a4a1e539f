"""What crosses an agent's socket."""
