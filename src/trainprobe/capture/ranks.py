"""A process's rank while it has no process group. It imports no framework."""

import os

from trainprobe.capture.frameworks import Framework

_assigned: list[tuple[int, int]] = []


def without_group(framework: Framework) -> tuple[int, int]:
    """The rank and the world size."""
    return _assigned[0] if _assigned else from_variables(framework)


def from_variables(framework: Framework) -> tuple[int, int]:
    for names in framework.rank_variables:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def assign(rank: int, world_size: int) -> None:
    """To a worker, whose variables are only those of the process that started it."""
    _assigned[:] = [(rank, world_size)]
