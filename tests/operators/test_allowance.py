import itertools
import math

import pytest

from trainprobe.numerics.operands import Computation, Operand
from trainprobe.operators.allowance import allowance
from trainprobe.operators.table import TABLE

INPUTS = ["self", "self other", "grad_output output", "input weight", "query key value"]
INPUTS += ["grad_out input weight", "self tensor1 tensor2", "input running_var"]
ODD = {"eps": -1.0, "scale": -1.0, "p": 2.0, "exponent": -0.5, "alpha": -2.0}


def bound(operator, names, shape, norm=1.0, arguments=None):
    out, *inputs = (
        Operand(name, shape, math.prod(shape), norm, -norm, norm, 1e-3)
        for name in ["out0", *names.split()]
    )
    call = Computation(operator, arguments or {}, inputs, out, [out], 1e-7, 1e-7)
    return allowance(call, standard=True).bound


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)], ids=str)
def test_every_rule_gives_a_bound_for_any_operands(shape):
    operators = [*(name for name, op in TABLE.ops.items() if op.rule), "fused_attention"]
    for operator, names, norm, arguments in itertools.product(operators, INPUTS, (0, 1), ({}, ODD)):
        assert bound(operator, names, shape, norm, arguments) >= 0, (operator, names)


def test_a_call_that_its_rule_does_not_fit_still_has_a_limit():
    names = "grad_output output"
    assert bound("_log_softmax_backward_data", names, ()) == bound("no_rule", names, ()) < 1


def test_the_sign_of_attentions_scale_does_not_matter():
    bounds = {bound("attention", "query key value", (2, 3), 1, {"scale": s}) for s in (-2, 2)}
    assert len(bounds) == 1
