"""Reads the docs, and runs their examples."""
