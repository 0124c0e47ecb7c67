"""Runs a framework's own profiler over chosen steps, for `trainprobe run --profile`."""
