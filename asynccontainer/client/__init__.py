"""Finding an agent and calling it. Nothing here imports the engine."""
