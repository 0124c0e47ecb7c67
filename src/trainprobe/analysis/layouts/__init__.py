"""Compares runs that spread one model over their ranks in different ways."""
