"""Each stage of the comparison, on steps that are built by hand."""

import dataclasses

import numpy as np
import pytest

from support.steps import StepBuilder, normal, report_of
from trainprobe.analysis.compare.attribute import PRECEDENCE
from trainprobe.analysis.compare.attribute.decisions import Status
from trainprobe.analysis.compare.bound.trace import Effect, Site
from trainprobe.analysis.compare.differences import EXACT, Bounded, Unbounded
from trainprobe.analysis.compare.explain import marks
from trainprobe.analysis.graph.heuristics import HEURISTICS, heuristic
from trainprobe.numerics.distance import relative_distance
from trainprobe.schema.records import NONE

X, W = normal(16, 32), normal(32, 32, seed=1) / 6
MM, TANH, SCALE = 2, 3, 4  # the calls of `model`


def model(dtype=np.float32, weight=W, tanh=np.tanh, scale=0.5, first=None, last=None):
    step = StepBuilder()
    w, x = step.weight("w", weight.astype(dtype)), step.enter(X.astype(dtype))
    y = step.op("aten.mm", np.matmul, first(step, x) if first else x, w)
    y = step.op("aten.mul", lambda a: a * scale, step.op("aten.tanh", tanh, y), other=scale)
    return step.leave(last(step, y) if last else y)


def bound_of(report, call):
    reference, suspect = report.trace.graphs
    a = reference.calls[report.trace.pairing.partner[call]].outputs[0]
    return report.trace.bounds[reference.hashes[a], suspect.hashes[suspect.calls[call].outputs[0]]]


def results(report):
    return [marks.worst(each) and marks.worst(each).result for each in marks.marks_of(report)]


def decided(report):
    return [(d.candidate.detector, d.candidate.calls[1], d.status) for d in report.decisions]


def test_align_pairs_around_a_copy():
    suspect = model(first=lambda step, x: step.op("aten.clone", np.copy, x))
    assert list(report_of(model(), suspect).trace.pairing.partner) == [0, 1, NONE, 2, 3, 4, 5]


def test_measure_gives_in_batches_what_it_gives_one_by_one():
    trace = report_of(model(), model(np.float16)).trace
    reference, suspect = trace.graphs
    assert list(trace.distances.counterparts) == list(range(5))
    for value in range(5):
        single = relative_distance(reference.fingerprint(value), suspect.fingerprint(value))
        assert trace.distances.errors[value] == pytest.approx(single, rel=1e-9)


def test_a_bound_names_its_rule():
    bound = bound_of(report_of(model(), model(np.float16)), MM)
    assert isinstance(bound, Bounded) and bound.rule == "matrix_product"
    assert 2**-11 < bound.limit < 0.05


def test_a_victim_has_the_bound_of_rounding_alone():
    report = report_of(model(), model(weight=normal(32, 32, seed=2) / 6))
    assert bound_of(report, TANH).limit < 1e-4 and results(report)[TANH] == marks.FOLLOWS


def test_integers_from_equal_floats_must_be_equal():
    def ranks(shift):
        return lambda step, y: step.op("aten.argmax", lambda a: a.argmax(1) + shift, y)

    report = report_of(model(last=ranks(0)), model(last=ranks(1)))
    assert bound_of(report, SCALE + 1) == EXACT and list(report.causes) == [SCALE + 1]


def test_integers_from_rounded_floats_have_no_bound_and_do_not_pass():
    def ranks(shift):
        return lambda step, y: step.op("aten.argmax", lambda a: a.argmax(1) * shift, y)

    report = report_of(model(last=ranks(1)), model(np.float16, last=ranks(-1)))
    bound = bound_of(report, SCALE + 1)
    assert isinstance(bound, Unbounded) and "argmax" in bound.reason
    assert not report.causes and "too far apart" in report.gaps[0]


def squeezed(kept, count, dtype=np.float32, gain=1):
    """A ReLU that lets `count` elements through, all of the size `kept`."""
    x = -np.abs(X)
    x[:count, 0] = kept
    step = StepBuilder()
    y = step.op("aten.clone", np.copy, step.enter(X.astype(dtype)))
    y = step.op("aten.mul", lambda _: x.astype(dtype), y, other=1)
    return step.leave(step.op("aten.relu", lambda a: np.maximum(a, 0) * dtype(gain), y))


@pytest.mark.parametrize("count", [1, 8])
def test_a_relu_may_keep_a_few_elements_that_are_mostly_error(count):
    assert not report_of(squeezed(1e-3, count), squeezed(6e-4, count, np.float16)).causes


@pytest.mark.parametrize("count", [1, 8])
def test_a_factor_on_a_few_elements_beyond_their_error_is_found(count):
    report = report_of(squeezed(0.02, count), squeezed(0.02, count, np.float16, gain=0.4))
    assert list(report.causes) == [3]


def test_a_wrong_kernel_is_followed_through_every_stage():
    report = report_of(model(), model(tanh=lambda a: np.tanh(a) * np.float32(1.01)))
    (excess,) = report.trace.excesses[1:]
    assert (excess.site, excess.calls, excess.effect) == (
        Site.RESULT,
        (TANH, TANH),
        Effect.SAME_CODE,
    )
    assert decided(report) == [("beyond_its_bound", TANH, Status.CONFIRMED)]
    assert (report.findings[0].culprit.op, report.findings[0].culprit.kind) == (
        "aten.tanh",
        "operator",
    )
    assert results(report) == [marks.IDENTICAL] * 3 + [marks.CAUSE] + [marks.FOLLOWS] * 2


def test_a_difference_that_is_undone_is_dismissed():
    def times(factor):
        return lambda step, y: step.op("aten.mul", lambda a: a * factor, y, other=factor)

    report = report_of(model(scale=0.5, last=times(4.0)), model(scale=2.0, last=times(1.0)))
    assert decided(report) == [("beyond_its_bound", SCALE, Status.DISMISSED)]
    assert not (report.causes or report.gaps) and results(report)[SCALE] == marks.AGREES_LATER


def test_a_setting_below_the_noise_is_a_cause():
    report = report_of(model(), model(np.float16, scale=0.5005))
    assert decided(report) == [("other_scalar_argument", SCALE, Status.CONFIRMED)]
    assert results(report)[SCALE] == marks.CAUSE


def test_a_frozen_weight_explains_the_gradients():
    def trained(is_trained, gradient):
        step = StepBuilder()
        step.weight("a", W, is_trained)
        w = step.weight("w", W.T)
        return step.leave(step.op("aten.mm", np.matmul, step.enter(X), w)).gradient("w", gradient)

    report = report_of(trained(True, W), trained(False, 2 * W))
    assert [status for *_, status in decided(report)] == [Status.CONFIRMED, Status.VICTIM]
    assert report.decisions[1].victim_of == 0 and list(report.causes) == [0]
    assert results(report)[0] == marks.CAUSE and results(report)[-1] == marks.FOLLOWS


def test_what_the_stages_hand_on_is_frozen():
    report = report_of(model(), model(scale=2.0))
    trace, decision = report.trace, report.decisions[0]
    stages = trace.pair, trace.pairing, trace.distances, trace, trace.excesses[1]
    for data in (*stages, decision.candidate, decision, report, report.findings[0]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(data, dataclasses.fields(data)[0].name, None)


def test_each_heuristic_has_one_name_and_a_reason():
    assert all(function.__doc__ for function in HEURISTICS.values())
    assert set(PRECEDENCE) <= set(HEURISTICS.values())

    def frozen_weight():
        """A second one."""

    with pytest.raises(ValueError, match="two heuristics are named frozen_weight"):
        heuristic(frozen_weight)
