"""Counts the false alarms on healthy custom operators, and the planted faults that are found.

PYTHONPATH=tests python benchmarks/custom_kernels.py
"""

import itertools
import tempfile
from collections import Counter
from pathlib import Path

import torch

import trainprobe
from support.custom_kernels import KERNELS, Build, custom_operator, last_rows, noisy, record, scaled

INPUTS = {
    "plain": {},
    "small": {"gain": 0.05},
    "before a ReLU": {"relu": True},
    "large": {"gain": 5},
    "offset": {"offset": 10},
    "last": {"last": True},
    "last and small": {"last": True, "gain": 0.05},
}
WITH_FAULTS = ("plain", "small", "before a ReLU")
BUILDS = {
    "bf16": Build(),
    "bf16 inside": Build(fp32_inside=False),
    "bf16 inside backward": Build(fp32_in_backward=False),
}
HEALTHY = [
    ("fp32", "bf16"),
    ("fp32", "bf16 inside"),
    *(("bf16", name) for name in list(BUILDS)[1:]),
]
FAULTS = {
    "5% too large": scaled(1.05),
    "15% too small": scaled(0.85),
    "5% noise": noisy(0.05),
    "15% noise": noisy(0.15),
    "a quarter of the rows 20% too small": last_rows(0.8),
}


def measure(folder: Path, name: str, inputs: str, counts: Counter) -> None:
    def run(label, build=None, dtype=torch.bfloat16):
        return record(folder / label, custom_operator(name), dtype, build, **INPUTS[inputs])

    runs = {label: run(label, build) for label, build in BUILDS.items()}
    runs["fp32"] = run("fp32", dtype=torch.float32)
    for theirs, ours in HEALTHY:
        verdict = trainprobe.compare(runs[theirs], runs[ours])
        counts["healthy", "passed" if verdict.passed else verdict.status] += 1
        if verdict.culprit:
            print(f"false alarm: {name}, {inputs}, {theirs} against {ours}")
    for fault, phase in itertools.product(FAULTS, ("forward", "backward")):
        if inputs in WITH_FAULTS:
            wrong = run(f"{fault} {phase}", Build(**{phase: FAULTS[fault]}))
            for reference in "fp32", "bf16":
                found = trainprobe.compare(runs[reference], wrong).culprit
                is_placed = found and (found.module, found.phase) == ("1", phase)
                counts[f"{fault}, against {reference}", "found" if is_placed else "missed"] += 1


if __name__ == "__main__":
    totals: Counter = Counter()
    for kernel, setting in itertools.product(KERNELS, INPUTS):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), kernel, setting, totals)
    for (what, outcome), count in sorted(totals.items()):
        print(f"{what}: {count} {outcome}")
