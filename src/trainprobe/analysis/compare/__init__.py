"""Compares two runs call by call. docs/architecture.md describes the stages."""
