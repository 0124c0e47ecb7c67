"""Each error rule against the real operator on perturbed tensors, from above and from below."""

import math
from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace

from support.operator_cases import CASES, WITHOUT_CASE, Case
from trainprobe.operators import lookup
from trainprobe.operators.allowance import allowance
from trainprobe.operators.rules import elementwise, summing
from trainprobe.operators.table import TABLE

ERROR = 1e-3
# The forward pass saved these, so they never differ unless its inputs do.
SAVED = {"mean", "save_mean", "out"}
WITHOUT_BF16 = {"avg_pool3d"}

# With ERROR in each input, a fault this many times the true error breaks the bound.
# These are the measured factors, rounded up. An operator's own overrides its rule's.
FOUND_FAULT = {
    "moves": 14, "adds": 8, "lerp:tensor": 20, "selects": 42, "multiplies": 12, "divides": 18,
    "adds_product": 18, "raises": 42, "exponential": 34, "logarithm": 19, "smooth": 10,
    "smooth_backward": 38, "step_backward": 80, "hardsigmoid_backward": 240, "thresholds": 7,
    "threshold:jump": 270, "dropout": 7, "matrix_product": 13, "addmm:scaled": 26,
    "convolution": 17, "sums": 12, "trace": 76, "averages": 12, "scatters": 20, "running_sum": 17,
    "norm": 85, "softmax": 30, "log_softmax": 27, "softmax_backward": 50, "normalisation": 42,
    "normalisation_backward": 105, "attention": 8, "picks_loss": 270, "distance_loss": 220,
    # These return no deviation, so the bound must allow for groups with a smaller one.
    **dict.fromkeys(("layer_norm", "rms_norm"), 14),
    "group_norm": 38, "batch_norm": 56, "batch_norm:small": 1230,
    # Any error may move a whole step.
    **dict.fromkeys(("steps", "div:floor", "fused_update"), math.inf),
}  # fmt: skip


def noise(tensor, size=ERROR):
    return tensor + size * tensor.square().mean().sqrt() * torch.randn_like(tensor)


def shift(tensor):
    return tensor + ERROR * tensor.square().mean().sqrt()


def spike(tensor):
    """Puts all of the error into the largest element."""
    return tensor + ERROR * tensor.norm() * (tensor.abs() == tensor.abs().max())


@cache
def outcomes(rule):
    """By case, then by perturbation."""
    found = {}
    for names, make in CASES[rule].items():
        for name in names.split():
            if not hasattr(torch.ops.aten, name.partition(":")[0]):  # in an older PyTorch
                continue
            case = Case(name, make)
            ways = {
                "noise": (noise, case.floats),
                "faint noise": (partial(noise, size=1e-5), case.floats),
                "loud noise": (partial(noise, size=2e-2), case.floats),
                "shift": (shift, case.floats),
                "spike": (spike, case.floats),
                "nothing": (noise, ()),
            }
            if name not in WITHOUT_BF16:
                ways["bf16"] = torch.clone, case.floats, torch.bfloat16
            if len(case.floats) > 1:
                ways |= {f"only {x}": (noise, [x]) for x in case.floats if x not in SAVED}
            found[name] = {way: list(case.perturbed(*how)) for way, how in ways.items()}
    return found


def every_outcome(rule):
    for name, ways in outcomes(rule).items():
        for way, results in ways.items():
            for call, distance in results:
                yield f"{call.out.name} of {name}, with {way}", call, distance


def test_every_rule_and_every_operator_with_a_rule_has_a_case():
    rules = {
        name
        for module in (elementwise, summing)
        for name, value in vars(module).items()
        if getattr(value, "__module__", "") == module.__name__ and not name.startswith("_")
    }
    assert rules == CASES.keys()
    tried = {name.partition(":")[0] for each in CASES.values() for name in " ".join(each).split()}
    assert {name for name in TABLE.ops if lookup(name).rule} - tried == WITHOUT_CASE


@pytest.mark.parametrize("rule", CASES)
def test_the_true_distance_is_within_the_bound(rule):
    for what, call, distance in every_outcome(rule):
        allowed = allowance(call, standard=True)
        assert allowed.rule == rule, what
        assert distance <= allowed.bound, what


@pytest.mark.parametrize("rule", CASES)
def test_a_fault_breaks_the_bound(rule):
    for name, ways in outcomes(rule).items():
        factor = FOUND_FAULT.get(name, FOUND_FAULT[rule])
        for call, distance in ways["noise"]:
            true_error = max(distance, ERROR * call.out.norm)
            assert allowance(call, standard=True).bound <= factor * true_error, name
        # On equal inputs only the operator's own rounding is left, whatever the rule.
        for call, _ in ways["nothing"]:
            assert allowance(call, standard=True).bound < ERROR * call.out.norm, name


@pytest.mark.parametrize("rule", CASES)
def test_the_generic_rule_would_raise_a_false_alarm_or_be_looser(rule):
    gains = []
    for what, call, distance in every_outcome(rule):
        generic = allowance(replace(call, operator="unlisted"), standard=True).bound
        if distance > generic:
            gains.append(math.inf)
        elif what.endswith("with noise"):
            gains.append(generic / allowance(call, standard=True).bound)
    assert max(gains) > 1.5
