"""`seed_all` and `random_save`."""

import functools
import os
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainprobe.capture.interventions import randomness
from trainprobe.capture.patching import Patches
from trainprobe.capture.torch.settings import rank_and_world_size
from trainprobe.capture.torch_backend import BACKEND
from trainprobe.compat.dumping.seeds import check_seeding
from trainprobe.compat.dumping.stacks import Stacks
from trainprobe.compat.monitor.outputs import append_rows
from trainprobe.compat.pytorch.patching import stand_in
from trainprobe.schema.errors import warn
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import write_text

DRAWS: dict[str, tuple[Any, str]] = {
    "random": (random, "random randint randrange uniform gauss choice choices sample shuffle"),
    "numpy.random": (
        np.random,
        "rand randn randint random uniform normal choice shuffle permutation",
    ),
    "torch": (
        torch,
        "rand randn randint randperm rand_like randn_like randint_like normal bernoulli "
        "multinomial poisson",
    ),
    "torch.Tensor": (torch.Tensor, "uniform_ normal_ bernoulli_ random_ exponential_"),
    "torch.nn.functional": (torch.nn.functional, "dropout dropout1d dropout2d dropout3d"),
}


class _Draws:
    """Random functions, once they are patched. That lasts as long as the process."""

    def __init__(self) -> None:
        self.seed: int | None = None  # from which every draw starts
        self.log: Path | None = None
        self.without_dropout = ExitStack()
        self._patches: Patches | None = None
        self._stacks, self._logged = Stacks(), set[tuple[str, tuple[str, ...]]]()

    def follow(self) -> None:
        wanted = self.seed is not None or self.log is not None
        if wanted and self._patches is None:
            self._patches = Patches()
            for prefix, (owner, names) in DRAWS.items():
                for name in names.split():
                    self._patches.add(
                        stand_in(owner, name, functools.partial(self._draw, prefix, name))
                    )
        elif not wanted and self._patches is not None:
            self._patches.remove()
            self._patches = None

    def start_log(self, path: Path) -> None:
        self.log, self._logged = write_text(path, "api_name,stack\n"), set()

    def _draw(
        self,
        prefix: str,
        name: str,
        original: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        if self.log is not None:
            self._note(self.log, f"{prefix}.{name}")
        if self.seed is not None:
            seeders = {"random": random.seed, "numpy.random": np.random.seed}
            seeders.get(prefix, torch.manual_seed)(self.seed)  # type: ignore[operator]
        return original(*args, **kwargs)

    def _note(self, log: Path, api: str) -> None:
        place = api, self._stacks.capture(sys._getframe(1))[0]
        if place not in self._logged:
            self._logged.add(place)
            try:
                append_rows(log, (), [[api, "\n".join(place[1])]])
            except OSError as error:
                self.log = None
                warn(f"random_save stopped: cannot write {log} ({error.strerror}).")


_draws = _Draws()


def seed_all(
    seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False
) -> None:
    """Seed Python, NumPy and PyTorch, and make cuDNN, cuBLAS and HCCL deterministic.

    Args:
        mode: Also ask PyTorch for deterministic algorithms.
        rm_dropout: Turn all dropout off.
        is_enhanced: Start every call of a random function from `seed`.
    """
    seed = check_seeding(seed, mode=mode, rm_dropout=rm_dropout, is_enhanced=is_enhanced)
    BACKEND.seed_everything(seed, deterministic=mode)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    _draws.without_dropout.close()
    if rm_dropout:
        _draws.without_dropout.enter_context(randomness.dropout_off())
    _draws.seed = seed if is_enhanced else None
    _draws.follow()


def random_save(output_path: str | os.PathLike[str] = "./output") -> None:
    """From now on, list each place that calls a random function in `random_rank<R>.csv`."""
    path = user_path(output_path).absolute() / f"random_rank{rank_and_world_size()[0]}.csv"
    _draws.start_log(path)
    _draws.follow()
