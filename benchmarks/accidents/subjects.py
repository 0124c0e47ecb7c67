"""The runs and histories whose payloads are changed, each with a reference."""

import math

import torch

from accidents import ranks_job
from accidents.training import train


def _scaled(factor):
    return lambda model: model[2].register_forward_hook(lambda *call: call[2] * factor)


def of_one_rank(root):
    """They differ from the reference, since equal hashes spare an analysis most of its work."""
    train("tensors", root / "reference", change=_scaled(1.0))
    train("tensors", root / "faulty", change=_scaled(1.5), check=True)
    train("run", root / "infinite", change=_scaled(math.inf))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        train("run", root / "narrow", change=_scaled(1.0))
    train("monitor", root / "watched", 40, alerts=False)
    train("monitor", root / "watched-faulty", 40, change=_scaled(1.5), alerts=False)
    runs = [(root / "reference", root / name) for name in ("faulty", "infinite", "narrow")]
    return [*runs, (root / "watched", root / "watched-faulty")]


def of_two_ranks(root):
    from support.processes import torchrun

    torchrun(2, root, ranks_job.__file__, root)
    ranks_job.train(root / "alone")
    pairs = [(root / name, root / "faulty-job") for name in ("job", "alone")]
    return [*pairs, (root / "watched-job", root / "watched-job")]
