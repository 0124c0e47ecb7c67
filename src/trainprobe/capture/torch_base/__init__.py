"""What all code for PyTorch builds on: its private interface, and reading tensors on the host."""
