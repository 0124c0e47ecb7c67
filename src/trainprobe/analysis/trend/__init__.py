"""Finds when and where a long run went bad."""
