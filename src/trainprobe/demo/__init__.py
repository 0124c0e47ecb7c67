"""The planted bug that `trainprobe demo` finds."""
