"""Counts the calls of random functions by place, and keeps the seeds that they were given."""

import functools
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainprobe.capture.patching import Patches
from trainprobe.compat.dumping.stacks import Stacks
from trainprobe.compat.pytorch.patching import stand_in
from trainprobe.compat.pytorch.seeding import DRAWS
from trainprobe.formats.msprobe.config_packs import RANDOM_FUNCTIONS
from trainprobe.schema.config import Configuration, Draws

_SEEDERS = {
    "random.seed": (random, "Python"),
    "numpy.random.seed": (np.random, "NumPy"),
    "torch.manual_seed": (torch, "torch"),
}


class RandomCalls:
    def __init__(self) -> None:
        self._patches: Patches | None = None
        self._stacks = Stacks()
        self._counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._seeds: dict[str, str] = {}

    def start(self) -> None:
        if self._patches is not None:
            return
        self._patches = Patches()
        owners = {f"{p}.{name}": owner for p, (owner, ns) in DRAWS.items() for name in ns.split()}
        for api, owner in (owners | {api: pair[0] for api, pair in _SEEDERS.items()}).items():
            self._patches.add(
                stand_in(owner, api.rpartition(".")[2], functools.partial(self._count, api))
            )

    def finish(self, config: Configuration) -> None:
        """Puts the functions back, and adds what was seen of them."""
        if self._patches is None:
            return
        self._patches.remove()
        self._patches = None
        config.seeds = self._seeds | (config.seeds or {})
        config.random_calls_of = RANDOM_FUNCTIONS
        config.random_calls = {
            api: [Draws(count, stack) for stack, count in places.items()]
            for api, places in self._counts.items()
        }
        self._counts, self._seeds = defaultdict(Counter), {}

    def _count(
        self, api: str, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._patches is not None:  # a script may have kept the stand-in
            self._counts[api][self._stacks.capture(sys._getframe(1))[0]] += 1
            seed = next(iter([*args, *kwargs.values()]), None)
            if api in _SEEDERS and isinstance(seed, int | np.integer):
                self._seeds[_SEEDERS[api][1]] = str(seed) if abs(int(seed)) < 2**128 else hex(seed)
        return original(*args, **kwargs)
