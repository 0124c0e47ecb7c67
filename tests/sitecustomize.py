"""Read by every process that a test starts: a quarter of such a process's time goes into searching
PyTorch's own objects for cycles, while importing and at exit."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
