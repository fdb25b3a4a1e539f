"""Whom to start next. Pure code: it does no I/O, and is told the time."""
