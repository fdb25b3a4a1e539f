"""Short programs that an engine runs beside its containers."""
