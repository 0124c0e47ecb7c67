"""Findings as text, JSON and tables."""
