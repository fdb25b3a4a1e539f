"""Running a further command in a live container."""
