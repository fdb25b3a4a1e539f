"""The Docker backend. It is loaded when the first container asks for it."""
