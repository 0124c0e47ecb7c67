"""Runs MindSpore's kernels, and compares them with references in NumPy."""
