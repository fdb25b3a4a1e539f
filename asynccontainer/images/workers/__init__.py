"""Filling a sandbox with what a spec's `fetch` names, by the means that pulls use."""
