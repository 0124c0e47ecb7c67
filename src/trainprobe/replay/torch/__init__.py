"""Replay on PyTorch."""
