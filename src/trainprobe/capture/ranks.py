"""A process's rank while it has no process group. It imports no framework."""

import os

from trainprobe.capture.frameworks import MINDSPORE, TORCH

_OPEN_MPI = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
_VARIABLES = {
    TORCH: (("RANK", "WORLD_SIZE"), _OPEN_MPI, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")),
    MINDSPORE: (("RANK_ID", "RANK_SIZE"), _OPEN_MPI),
}

_assigned: list[tuple[int, int]] = []


def without_group(framework: str) -> tuple[int, int]:
    """The rank and the world size."""
    return _assigned[0] if _assigned else from_variables(framework)


def from_variables(framework: str) -> tuple[int, int]:
    for names in _VARIABLES[framework]:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def assign(rank: int, world_size: int) -> None:
    """To a worker, whose variables are only those of the process that started it."""
    _assigned[:] = [(rank, world_size)]


def is_scheduler() -> bool:
    """msrun runs the script once more for its scheduler, as another rank 0."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"
