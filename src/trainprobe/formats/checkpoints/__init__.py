"""Checkpoints of any framework, as named weights that are read one at a time."""
