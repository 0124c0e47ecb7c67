"""What one seed draws, and what its three runs share."""

import random
from dataclasses import dataclass, field
from pathlib import Path

import torch

import trainprobe
from mutations.batching import models


class NoPlace(Exception):
    """The fault does not fit this architecture."""


@dataclass
class Case:
    seed: int
    architecture: str
    precision: str  # of the suspects. The reference has it too, or fp32.
    folder: Path
    fault: str = ""
    modules: list[str] = field(default_factory=list)  # under any of which the culprit must lie
    kinds: list[str] = field(default_factory=list)  # or else what it must be
    results: dict[str, torch.Tensor] = field(default_factory=dict)  # by run, to size the fault
    remarks: list[str] = field(default_factory=list)

    def chance(self, purpose: str) -> random.Random:
        return random.Random(f"{self.seed} {purpose}")

    def pick(self, purpose: str, options: list):
        chosen = self.chance(purpose).choice(options)
        if f"{purpose}={chosen}" not in self.remarks:
            self.remarks.append(f"{purpose}={chosen}")
        return chosen

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def dtype(self, run: str) -> torch.dtype:
        is_low = run != "reference" or self.pick("one dtype", [True, False])
        return torch.bfloat16 if self.precision == "bf16" and is_low else torch.float32

    def model(self, run: str, dropout: float = 0.0) -> torch.nn.Module:
        attention = self.pick(
            "attention" + " of the reference" * (run == "reference"), ["sdpa", "eager"]
        )
        model = models.build(self.architecture, self.seed, attention, dropout)
        kept = [(m, m.inv_freq) for m in model.modules() if hasattr(m, "inv_freq")]
        model.to(self.dtype(run))
        for module, frequencies in kept:
            module.inv_freq = frequencies
        return model

    def record(self, model, run: str, **options):
        return trainprobe.record(model, self.folder / run, overwrite=True, **options)

    def plant(self, run: str, model, faults: dict, when=lambda hidden: True) -> None:
        if run == "faulty":
            if (path := faults[self.fault](model, self.chance(self.fault), when)) is None:
                raise NoPlace
            self.modules = [path]

    def size(self) -> float:
        """How far the fault moves the results, as a multiple of what rounding does."""
        theirs, healthy, faulty = (
            self.results[x].double() for x in ("reference", "healthy", "faulty")
        )
        if faulty.shape != healthy.shape:
            return float("inf")
        return float((faulty - healthy).norm() / ((healthy - theirs).norm() + 1e-7 * theirs.norm()))
