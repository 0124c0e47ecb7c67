"""What `trainprobe run` does around a script. Importing it imports no NumPy and no framework."""
