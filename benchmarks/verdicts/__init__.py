"""Stored pairs of runs, their verdicts, and which heuristics each verdict needs."""
