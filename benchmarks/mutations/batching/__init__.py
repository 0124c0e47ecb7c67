"""Pairs of runs that do the same work in other batches, with and without a fault."""
