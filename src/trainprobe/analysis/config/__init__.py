"""Compares the configurations of two trainings."""
