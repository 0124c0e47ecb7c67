"""Where the time and the memory of a profiled step go."""
