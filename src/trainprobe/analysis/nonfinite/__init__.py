"""Finds the origin of the first harmful NaN or Inf."""
