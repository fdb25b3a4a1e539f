"""The driver's files and device nodes, and their injection into a container."""
