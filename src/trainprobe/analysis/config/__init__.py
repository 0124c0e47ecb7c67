"""Compares the set-ups of two trainings."""
