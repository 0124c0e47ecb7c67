"""Measures a PyTorch training cheaply, step after step."""
