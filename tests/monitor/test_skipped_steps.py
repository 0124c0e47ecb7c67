"""Steps that a gradient scaler skipped, on hand-built histories."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from trainprobe.analysis.trend.watcher import Watcher
from trainprobe.report.trend import of_runs
from trainprobe.schema.history import GRADIENT, ROW, VECTOR, Block, History, Key, Series


def gradients(*names):
    return [Series(Key(GRADIENT, name), (2, 2), "float32") for name in names]


def block_of(steps, series, skipped):
    shape = len(steps), len(series)
    rows = np.zeros(shape, ROW)
    rows["count"], rows["norm"] = 4, 1
    return Block(np.array(steps), rows, np.full(len(steps), skipped), np.zeros(shape, VECTOR))


def history_of(skipped):
    series = gradients("a", "b")
    block = block_of(range(3), series, skipped)
    own = SimpleNamespace(series=series, steps=block.steps, block=lambda *_: block)
    own.problems, own.closing = [], None
    return History(Path("run"), {0: own})


@pytest.mark.parametrize(("skipped", "status"), [(False, "identical"), (True, "inconclusive")])
def test_runs_pass_only_if_a_step_was_compared(skipped, status):
    assert of_runs([history_of(False), history_of(skipped)])["status"] == status


def test_a_parameter_may_first_appear_in_a_skipped_last_step():
    series = gradients("a", "b")
    watcher = Watcher(series, 0)
    watcher.feed(block_of(range(6), series, False))
    series += gradients("c")
    watcher.feed(block_of([6], series, True))
    assert watcher.finish() == []
