"""Analyses of recorded runs. None of them imports a framework."""
