"""What outlives the engine: the database, its records, and each container's directory."""
