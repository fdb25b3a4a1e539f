"""The process that keeps one container, and outlives the engine."""
