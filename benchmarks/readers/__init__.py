"""Inputs for every reader, and ways to damage them."""
