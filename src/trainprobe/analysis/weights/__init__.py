"""Compares two checkpoints, with at most two tensors in memory."""
