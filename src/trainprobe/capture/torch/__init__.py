"""Capture for PyTorch."""
