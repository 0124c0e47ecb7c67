"""Trainings of several ranks, for `processes.torchrun`."""
