"""Compares values that a program saved by name."""
