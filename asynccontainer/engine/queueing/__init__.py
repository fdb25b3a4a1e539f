"""The way into the queue and through it: submissions, dependencies, admission and limits."""
