"""Compares a run that goes on from a checkpoint with one that was not interrupted."""
