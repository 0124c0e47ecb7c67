"""Steps that a gradient scaler skipped, or the loop itself."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainprobe
from support.long_runs import cause, loss_of, network, trend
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


@pytest.mark.parametrize(
    ("bad", "every", "status"),
    [
        (range(13, 40), 1, "incidents"),
        (range(13, 40), 100, "incidents"),
        (range(13, 18), 1, "healthy"),
        (range(5), 100, "healthy"),
        (range(20), 1, "inconclusive"),
    ],
)
def test_a_scaler_that_keeps_skipping(bad, every, status, tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())
    scaler = torch.amp.GradScaler("cpu")
    with trainprobe.monitor(model, optimizer, tmp_path, every=every) as run:
        for step in range(max(bad.stop, 20)):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step in bad else 1)).backward()
            scaler.unscale_(optimizer)
            run.log("norm", torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
            scaler.step(optimizer)
            scaler.update()
    assert trend(tmp_path)["status"] == status


@pytest.mark.parametrize("logs_loss", [False, True])
def test_a_loop_that_throws_a_bad_batch_away(logs_loss, tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())
    with trainprobe.monitor(model, optimizer, tmp_path) as run:
        for step in range(8):
            optimizer.zero_grad()
            (loss := loss_of(model, step) * (torch.nan if step == 3 else 1)).backward()
            logs_loss and run.log("loss", loss)
            loss.isfinite() and optimizer.step()
    data = trend(tmp_path)
    assert data["notes"] == ["the training discarded NaN or Inf gradients in step 3"]
    assert cause(data)[:2] == ("nonfinite", 3) if logs_loss else data["status"] == "healthy"
