"""Compares steps that do the same work in other batches. docs/batching.md has the method."""
