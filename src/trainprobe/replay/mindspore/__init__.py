"""Runs MindSpore's kernels, and holds them against references in NumPy."""
