import math
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

from trainprobe.replay.examination import repeatability
from trainprobe.replay.invocation import Invocation
from trainprobe.schema.records import Kind, Signature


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
