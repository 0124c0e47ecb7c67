"""Faults planted at seeded random places in stock architectures, and healthy pairs."""
