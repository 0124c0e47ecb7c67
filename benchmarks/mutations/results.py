"""A training's results as plain arrays, and the size of a fault, measured without trainprobe."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from mutations.job import Job, wide

# By rank, step, group and name.
Results = dict[tuple[int, int, str, str], np.ndarray]

STATE = ("weight", "average", "buffer")
# No healthy run is expected to be closer than this: one rounding, or a few in fp32.
_FLOORS = {"fp32": 2.0**-20, "bf16": 2.0**-9, "fp16": 2.0**-12}


class Keeper:
    """Copies results behind the recorder's back, so that keeping them adds no calls."""

    def __init__(self, job: Job):
        self.job = job
        self.results: Results = {}

    def keep(self, step: int, group: str, tensors: dict[str, Tensor], scale: float = 1.0) -> None:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            for name, tensor in tensors.items():
                value = wide(tensor.detach()).cpu().numpy() / scale
                if name in self.job.permuted:
                    dimension, order = self.job.permuted[name]
                    value = value.take(order.numpy().argsort(), dimension)
                self.results[self.job.rank, step, group, name] = np.asarray(value)

    def gradients(self, step: int) -> None:
        job = self.job
        with torch._C._DisableTorchDispatch():
            scale = 1.0 if job.config.clip else job.scaler.get_scale()
        present = {name: w.grad for name, w in job.weights.items() if w.grad is not None}
        self.keep(step, "gradient", present, scale)

    def state(self, step: int) -> None:
        job = self.job
        self.keep(step, "weight", job.weights)
        self.keep(step, "average", dict(zip(job.weights, job.averages, strict=False)))
        self.keep(step, "buffer", dict(job.model.named_buffers()))


def size(
    reference: Results, healthy: Results, faulty: Results, precision: str
) -> tuple[float, str]:
    """The largest ratio of the faulty run's error to the healthy run's, and where it is."""
    reference, healthy, faulty = map(_changes, (reference, healthy, faulty))
    floor = _FLOORS[precision.removeprefix("autocast-")]
    pooled = _pooled_errors(reference, healthy)
    largest = 0.0, ""
    for key, value in reference.items():
        rank, step, group, name = key
        # Adam's first updates are signs. Whether one flips in a small weight is luck, so a
        # weight is granted the error of all weights together.
        share = max(floor, pooled[key[:3]]) if group in ("weight", "average") else floor
        usual = max(_distance(value, healthy.get(key)), share * _norm(value))
        if 0 < usual < np.inf:
            ratio = _distance(value, faulty.get(key)) / usual
            largest = max(largest, (ratio, f"{group} {name}, step {step}, rank {rank}"))
    return largest


def differ(healthy: Results, faulty: Results) -> bool:
    """Whether two runs are further apart than rounding in fp32 takes them."""
    errors = _pooled_errors(healthy, faulty)
    if any(error > 1e-5 for (*_, group), error in errors.items() if group not in STATE[:2]):
        return True
    # Adam blows rounding in a vanishing gradient up to a whole update. So weights count only
    # while all gradients have been equal, and then by much less.
    parted = [step for (_, step, group), error in errors.items() if group == "gradient" and error]
    return any(
        _distance(value, faulty.get(key)) > 2.0**-22 * _norm(value)
        for key, value in healthy.items()
        if key[2] in STATE and key[1] < min(parted, default=np.inf)
    )


def _changes(results: Results) -> Results:
    """State as what each step added to it, beside which a fault is not lost."""
    return {
        (rank, step, group, name): value - results[rank, step - 1, group, name]
        if group in STATE
        else value
        for (rank, step, group, name), value in results.items()
        if step >= 0
    }


def _pooled_errors(base: Results, other: Results) -> dict[tuple[int, int, str], float]:
    squares = defaultdict(lambda: np.zeros(2))
    for key, value in base.items():
        if np.isfinite(norm := _norm(value)):
            squares[key[:3]] += _distance(value, other.get(key)) ** 2, norm**2
    return {key: float(np.sqrt(off / (whole or 1))) for key, (off, whole) in squares.items()}


def _distance(value: np.ndarray, other: np.ndarray | None) -> float:
    return _norm(value if other is None else value - other)


def _norm(value: np.ndarray) -> float:
    norm = float(np.linalg.norm(value.astype(np.float64).ravel()))
    return norm if np.isfinite(norm) else np.inf
