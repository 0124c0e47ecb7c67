"""A small training under msprobe's monitors, and ways to look into their files."""

import csv
import json
import math
from contextlib import contextmanager

import pytest
import torch

from support.dumping import Net, batch
from trainprobe.compat import TrainerMon
from trainprobe.formats.histories import open_history
from trainprobe.report import trend

OPS = ["norm", "min", "max", "mean", "nans", "zeros"]
EVERYTHING = {
    **{f"{name}_distribution": True for name in ("xy", "wg", "mv", "param")},
    **{"recording_l2_features": True, "l2_targets": {"linear_hook": []}, "ops": OPS},
}


def written(path, config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config))
    return path


def trainer(model=None):
    model = model or Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def train(steps=1, micro_batches=1, before_update=lambda: None):
        for _ in range(steps):
            for turn in range(micro_batches):
                model(batch() * (turn + 1)).square().mean().backward()
            before_update()
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizer, train


@contextmanager
def watching(folder, model, optimizer, start_iteration=0, **config):
    monitor = TrainerMon(written(folder / "config.json", config))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MONITOR_OUTPUT_DIR", str(folder))
            monitor.set_monitor(model, optimizer, start_iteration=start_iteration)
        yield monitor
    finally:
        monitor.stop()


def monitored(folder, steps=2, micro_batches=1, **config):
    model, optimizer, train = trainer()
    with watching(folder, model, optimizer, **config):
        train(steps, micro_batches)
    return folder


def rows(folder, pattern):
    found = []
    for path in sorted(folder.glob(pattern)):
        with path.open(encoding="utf-8-sig", newline="") as file:
            found += csv.DictReader(file)
    return found


def assert_same_rows(ours, theirs, relative=1e-5):
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        assert list(a) == list(b)
        # A key's bias has no gradient but rounding, which varies by processor. Adam follows it.
        least = 2e-2 if a.get("name", "").endswith(("qkv.bias", "qkv.output")) else 2e-6
        for name in (name for name in a if a[name] != b[name]):
            close = math.isclose(float(a[name]), float(b[name]), rel_tol=relative, abs_tol=least)
            assert close, (name, a, b)


def verdict(path):
    return trend.of_runs([open_history(path)])
