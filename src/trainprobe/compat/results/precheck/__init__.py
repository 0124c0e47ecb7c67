"""Runs the calls of a dump again, under the operator checks of `trainprobe.replay`."""
