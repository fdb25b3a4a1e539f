"""What the command line prints: messages, tables, progress bars and live reports."""
