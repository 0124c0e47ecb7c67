"""Running recorded operators again. Only `torch/` knows a framework."""
