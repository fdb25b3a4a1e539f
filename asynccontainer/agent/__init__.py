"""The daemon: an engine behind a Unix socket."""
