"""Checks the arguments of `seed_all`."""

import numpy as np

from trainprobe.schema.errors import TrainprobeError


def check_seeding(seed: int, **flags: bool) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise TrainprobeError(f"seed_all: give a seed from 0 to {2**32 - 1}, not {seed!r}.")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TrainprobeError(f"seed_all: {name} must be True or False, not {flag!r}.")
    return int(seed)
