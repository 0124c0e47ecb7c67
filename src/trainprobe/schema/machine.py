"""What this process may use of its machine."""

import os


def usable_cores() -> int:
    """A scheduler may have bound the process to a few of them."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
