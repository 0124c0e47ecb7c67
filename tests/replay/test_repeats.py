import math
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainprobe
from trainprobe.replay.examination import repeatability
from trainprobe.replay.invocation import Invocation
from trainprobe.replay.survey import likeness
from trainprobe.schema.records import Kind, Signature
from trainprobe.store.reader import open_run


@pytest.mark.parametrize(
    ("first", "second", "distance"),
    [
        ([math.nan, 0.0], [math.nan, -0.0], None),
        ([math.nan, 1.0], [0.0, 1.0], 1.0),
        ([math.inf, 1.0], [math.inf, 2.0], 0.5),
        ([1e300], [2e300], 0.5),
        ([2**60], [2**60 + 1], 0.0),
    ],
)
def test_results_that_alternate(first, second, distance):
    results = cycle({"out": np.array(values)} for values in (first, second))
    kernel = SimpleNamespace(run=lambda call: next(results))
    call = Invocation(Signature(Kind.OPERATOR, "aten.add"), {}, "cpu")
    found = repeatability(kernel, call, next(results), 1)
    assert (found and (found.check.result, found.check.error)) == (
        None if distance is None else ("failed", distance)
    )


def test_round_scalars_are_replayed_apart_and_step_sizes_together(tmp_path):
    x = torch.rand(5) + 1
    with trainprobe.record(torch.nn.Identity(), tmp_path):
        for exponent in 0.5, 3.0, 0.0011, 0.0012:
            x.pow(exponent)
    step = open_run(tmp_path).step(0, 0)
    keys = [likeness(step, index) for index in range(len(step.calls))]
    assert [keys.index(key) for key in keys] == [0, 1, 2, 2]
