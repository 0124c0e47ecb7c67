"""Reads the dumps of msprobe 8 and 26."""
