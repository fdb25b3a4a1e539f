"""The commands' flags and operands, and how a command line is parsed."""
