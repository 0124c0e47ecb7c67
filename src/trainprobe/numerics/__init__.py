"""Fingerprints, error metrics and rounding bounds."""
