"""Replicas on hand-built runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from trainprobe.analysis.ranks.replicas import Replicas, holdings_of
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.records import (
    NONE,
    Call,
    Group,
    Kind,
    Module,
    Origin,
    Phase,
    Signature,
    Spec,
    Tables,
    Value,
)
from trainprobe.schema.run import Step, nothing_saved

WEIGHTS = 60


def step_of(rank, factor_of_first):
    """Every gradient is a rounding away from the other rank's."""
    tables = Tables(
        modules=[Module(0, f"layer{n}", f"layer{n}", NONE, "Linear", {}) for n in range(WEIGHTS)],
        specs=[Spec("float32", (100,), (1,), "cpu")],
        signatures=[Signature(k, "weight", inputs=("x",)) for k in (Kind.PARAMETER, Kind.GRADIENT)],
        groups=[Group("world", (0, 1))],
    )
    step, weight = Step(0, rank, tables, nothing_saved), np.arange(100, dtype=np.float32)
    for module in range(WEIGHTS):
        factor = factor_of_first if module == 0 else 1 + rank * 2.0**-23
        step.replicas.append((len(step.calls), 0))
        for signature, array in enumerate((weight, weight * np.float32(factor))):
            phase = Phase.BACKWARD if signature else Phase.PARAMETER
            step.calls.append(Call(signature, phase, module, NONE, NONE, (len(step.values),)))
            step.values.append(Value(0, fingerprint_array(array), origin=Origin.EXTERNAL))
    tables.signatures.append(Signature(Kind.OPTIMIZER, "SGD"))
    step.calls.append(Call(2, Phase.OPTIMIZER, NONE, NONE, NONE, ()))
    return step


@pytest.mark.parametrize(("factor", "blamed"), [(1, []), (2, ["layer0"])])
def test_many_rounded_gradients_hide_no_wrong_one(factor, blamed):
    steps, replicas, reads = [step_of(0, 1), step_of(1, factor)], Replicas(), []
    for step in steps:
        replicas.add(step.rank, [holdings_of(step)])
    run = SimpleNamespace(step=lambda rank, _: reads.append(rank) or steps[rank])
    assert [culprit.module for culprit in replicas.culprits(run)] == blamed
    assert len(reads) == len(steps) + len(blamed)
