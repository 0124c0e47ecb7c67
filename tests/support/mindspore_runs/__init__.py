"""Models and kernels for the tests under MindSpore."""
