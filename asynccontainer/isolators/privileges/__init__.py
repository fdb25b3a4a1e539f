"""What the command may do: capabilities, resource limits and the system call filter."""
