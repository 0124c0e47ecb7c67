"""Error rules for operators that sum: products of matrices, norms, softmax and losses.

A sum can cancel, so its error is measured against the size that its terms would add up to with
random signs, where that is larger than the result.
"""

import math

from trainprobe.numerics.operands import Computation, Operand, quotient
from trainprobe.operators.attention import (
    common_arguments,
    common_name,
    head_width,
    is_mask,
    main_results,
    scale_of,
)


def _accumulated(call: Computation, terms: float, size: float) -> float:
    """Rounding in a running total grows as the root of the number of terms."""
    return (call.roundoff + call.wide_roundoff * math.sqrt(terms)) * size


def _bilinear(call: Computation, a: Operand, b: Operand, terms: float) -> tuple[float, float]:
    out = call.out
    size = max(out.norm, a.rms * b.rms * math.sqrt(terms * out.size))
    typical = math.hypot(a.relative, b.relative) * size + _accumulated(call, terms, size)
    # An error may line up with the other factor's largest entries, as outlier channels make it.
    extra = sum(
        x.rms_error * math.sqrt(terms * out.size) * min(y.peak, y.rms * math.sqrt(terms))
        for x, y in ((a, b), (b, a))
    )
    return typical, extra


def _with_bias(
    call: Computation, bias: Operand | None, rest: tuple[float, float], beta: float = 1.0
) -> tuple[float, float]:
    added = (bias.error + call.roundoff * bias.norm) * bias.spread_to(call.out) if bias else 0.0
    return rest[0] + max(beta, 1.0) * added, rest[1]


def matrix_product(call: Computation) -> tuple[float, float]:
    if call.operator == "matmul_backward":  # both gradients in one call, as Ascend computes them
        gradient, x, other = call.inputs
        terms = gradient.size * x.shape[-1] / call.out.size
        return _bilinear(call, gradient, other if call.out.name == "out0" else x, terms)
    fused = call.operator in ("addmm", "baddbmm", "addmv")
    bias = call.input("self" if fused else "bias")
    factors = [x for x in call.inputs if x is not bias]
    if len(factors) < 2:
        return math.inf, math.inf
    a, b = factors[:2]
    typical, extra = _bilinear(call, a, b, a.shape[-1] if a.shape else 1)
    # baddbmm ignores its first argument when beta is 0, and callers then pass garbage.
    beta = abs(call.number("beta", default=1.0))
    alpha = max(abs(call.number("alpha", default=1.0)), 1.0)
    return _with_bias(call, bias if beta else None, (alpha * typical, alpha * extra), beta)


def convolution(call: Computation) -> tuple[float, float]:
    x, weight, gradient = call.input("input"), call.input("weight"), call.input("grad_output")
    if not (x and weight):
        return math.inf, math.inf
    swept = x if call.arguments.get("transposed") else gradient or call.out
    terms = swept.size * weight.size / weight.shape[0] / call.out.size
    if gradient is None:
        return _with_bias(call, call.input("bias"), _bilinear(call, x, weight, terms))
    if call.out.name == "out2":
        return _sum_of(call, gradient, 1.0)
    return _bilinear(call, gradient, weight if call.out.name == "out0" else x, terms)


def _sum_of(call: Computation, x: Operand, scale: float) -> tuple[float, float]:
    terms, out = max(x.size / call.out.size, 1.0), call.out
    size = max(out.norm, scale * x.norm)
    # Errors of one sign add up in full.
    return x.relative * size + _accumulated(call, terms, size), scale * x.error * math.sqrt(terms)


def sums(call: Computation) -> tuple[float, float]:
    return _sum_of(call, call.inputs[0], 1.0)


def averages(call: Computation) -> tuple[float, float]:
    x = call.inputs[0]
    return _sum_of(call, x, min(call.out.size / x.size, 1.0))


def scatters(call: Computation) -> tuple[float, float]:
    """Any number of rows may land on one, and kernels add them in the low-precision dtype."""
    x = call.inputs[0] if "backward" in call.operator else call.inputs[-1]
    rows = x.size / x.shape[-1] if len(x.shape) > 1 else x.size
    if "pool" in call.operator or "upsample" in call.operator:
        rows = 16  # how many windows share an element
    others = [] if "backward" in call.operator else call.inputs[:-1]
    size = max(call.out.norm, x.norm)
    typical = x.relative * size + call.roundoff * size + sum(y.error for y in others)
    return typical, (x.error + call.roundoff * size) * math.sqrt(rows)


def running_sum(call: Computation) -> tuple[float, float]:
    x = call.inputs[0]
    length = max(x.shape, default=1)
    size = max(call.out.norm, x.norm * math.sqrt(length))
    return x.relative * size + _accumulated(call, length, size), x.error * length


def norm(call: Computation) -> tuple[float, float]:
    x, out = call.inputs[0], call.out
    terms = x.size / out.size
    if call.operator.startswith("var") and out is call.siblings[0]:
        error = x.error / math.sqrt(terms)
        return 2 * x.relative * out.norm, 4 * error * (math.sqrt(out.peak) + error)
    # A sequential sum of squares errs with one sign, so linearly in its length.
    drift = call.wide_roundoff * terms * out.norm
    gain = math.sqrt(terms) if call.number("ord", "p", default=2.0) < 2 else 1.0
    return x.relative * out.norm + _accumulated(call, terms, out.norm), 2 * gain * x.error + drift


def softmax(call: Computation) -> tuple[float, float]:
    """An absolute error in the scores is a relative error in the result."""
    x, out = call.inputs[0], call.out
    shifted = call.wide_roundoff * x.peak * out.norm
    return x.rms_error * out.norm + shifted, x.error * out.peak


def log_softmax(call: Computation) -> tuple[float, float]:
    x, width = call.inputs[0], max(call.inputs[0].shape, default=1)
    typical = x.error + call.roundoff * math.sqrt(x.size) + call.wide_roundoff * x.norm
    return typical, x.error * math.sqrt(width)


def softmax_backward(call: Computation) -> tuple[float, float]:
    gradient, y = call.inputs[0], call.inputs[-1]
    if "log" in call.operator:
        typical = gradient.error + (y.rms_error + call.roundoff) * gradient.norm
        return typical, 2 * y.error * gradient.peak + gradient.error * math.sqrt(max(y.shape))
    size = max(call.out.norm, gradient.rms * y.norm)
    typical = (gradient.relative + y.relative + call.roundoff) * size
    return typical, 2 * (gradient.error * y.peak + y.error * gradient.peak)


def _fixed_variance(call: Computation) -> Operand | None:
    """Returns the running variance, if the call uses it instead of the batch's own."""
    return None if call.arguments.get("training") else call.input("running_var")


def _inverse_deviation(call: Computation) -> tuple[float, float]:
    """Typical and largest factor by which a normalisation scales its input."""
    names = ("rstd", "save_invstd", "save_var", "save_var_transform")
    forward = call.siblings[2:3] if "rms" not in call.operator else call.siblings[1:2]
    found = call.input(*names) if "backward" in call.operator else next(iter(forward), None)
    if found and found.norm and not found.name.startswith("running"):
        return found.rms, found.peak
    eps = call.number("eps", "epsilon", default=1e-5)
    if variance := _fixed_variance(call):
        return (variance.rms + eps) ** -0.5, quotient(1, math.sqrt(variance.least + eps))
    x = call.input("input") or call.inputs[0]
    # No deviation is returned. The range shows an offset, and groups differ by a modest factor:
    # channels more than tokens do.
    deviation = x.rms if "rms" in call.operator else min(x.rms, (x.high - x.low) / 6)
    typical = quotient(1, math.sqrt(deviation**2 + eps))
    spread = 2.0 if "layer" in call.operator or "rms" in call.operator else 8.0
    return typical, min(spread * typical, quotient(1, math.sqrt(eps)))


def normalisation(call: Computation) -> tuple[float, float]:
    """Subtracting the mean is a cancellation, whose extent the inverse deviation shows."""
    x, weight, out = call.input("input") or call.inputs[0], call.input("weight"), call.out
    rms_gain, peak_gain = _inverse_deviation(call)
    error = x.error + call.wide_roundoff * x.norm
    if out.size != x.size:  # a mean, a deviation, or a running one
        previous = call.input(out.name)
        per_group = error * math.sqrt(out.size / x.size)
        slope = max(1.0, 2 * x.peak) if "running" in out.name else max(1.0, peak_gain**2)
        typical = x.relative * out.norm + _accumulated(call, x.size / out.size, out.norm)
        return typical + (previous.error if previous else 0.0), 2 * per_group * slope
    rms_weight, peak_weight = (weight.rms, weight.peak) if weight else (1.0, 1.0)
    rest = [y for y in call.inputs if y is not x and y is not weight]
    shifts = sum(y.error * y.spread_to(out) * max(1.0, peak_gain * peak_weight) for y in rest)
    scales = weight.error * weight.spread_to(out) if weight else 0.0
    if _fixed_variance(call) and rms_weight:  # the result need not be normalised
        size = max(1.0, out.rms / rms_weight)
        shifts, scales = size * shifts, size * scales
    typical = error * rms_gain * rms_weight + scales + _accumulated(call, x.shape[-1], out.norm)
    worst = 2 * error * peak_gain * peak_weight + scales * math.sqrt(x.size / max(x.shape))
    return typical, worst + 2 * shifts


def normalisation_backward(call: Computation) -> tuple[float, float]:
    gradient, x = call.input("grad_out", "grad_output"), call.input("input")
    if not (gradient and x):
        return math.inf, math.inf
    weight, out = call.input("weight"), call.out
    rms_gain, peak_gain = _inverse_deviation(call)
    others = (y.relative for y in call.inputs if y.name not in ("mean", "save_mean", "bias"))
    relative = math.hypot(x.rms_error * rms_gain, *others) + call.roundoff
    if out.name != "out0":
        size, terms = max(out.norm, gradient.norm), gradient.size / out.size
        # The CPU's kernels add these up in the low-precision dtype.
        extra = 2 * (relative * gradient.norm + call.roundoff * size) * math.sqrt(terms)
        return relative * size + _accumulated(call, terms, size), extra
    rms_weight, peak_weight = (weight.rms, weight.peak) if weight else (1.0, 1.0)
    size = max(out.norm, gradient.norm * rms_gain * rms_weight)
    return relative * size, 2 * relative * gradient.norm * peak_gain * peak_weight


def attention(call: Computation) -> tuple[float, float]:
    named = {common_name(call.operator, x.name): x for x in call.inputs}
    if len(call.inputs) == 1:  # a dump lists only the gradient
        return math.inf, math.inf
    if named.keys() >= {"query", "key", "value"}:
        q, k, v = named["query"], named["key"], named["value"]
    elif any(x.is_gradient for x in call.inputs):
        raise ValueError("any of the inputs may be the query")
    else:
        q, k, v = call.inputs[:3]
    arguments = common_arguments(call.operator, call.arguments)
    out, width = call.out, head_width(q.shape, arguments)
    scale = abs(scale_of(q.shape, arguments))
    # The errors of a score's terms have random signs.
    score = scale * q.rms * k.rms * math.sqrt(width)
    masks = sum(x.rms_error for name, x in named.items() if is_mask(name))
    score_error = math.hypot(q.relative, k.relative, call.roundoff) * score + masks
    relative = score_error + v.relative + call.roundoff
    gradient = named.get("gradient")
    main = list(main_results(call.operator, [x.name for x in call.siblings], bool(gradient)))
    # The size of the terms that cancel in the result, and their relative error.
    if gradient is None:
        terms, error = (v.rms, v.relative) if out.name in main else (1.0, relative)
    elif out.name in main[2:]:
        relative += gradient.relative
        terms, error = gradient.rms * math.sqrt(q.size / k.size), gradient.relative
    else:
        # A row of the scores' gradient adds up to 0, so what all keys or values share drops out.
        relative += gradient.relative + q.relative + k.relative
        averaged = named["out"].rms if "out" in named else v.rms
        terms = gradient.rms * averaged * math.sqrt(width) * math.sqrt(q.size / out.size)
        terms *= scale * max(q.rms, k.rms) if out.name in main else 1.0
        error = math.hypot(*(x.relative for x in (gradient, k, v, named.get("out", v))))
    cancelled = (error + call.roundoff) * terms * math.sqrt(out.size)
    # Measured errors are 0.2 to 0.6 of `relative`, since a softmax ignores its scores' mean.
    return 0.6 * relative * out.norm, cancelled


def picks_loss(call: Computation) -> tuple[float, float]:
    x, out = call.inputs[0], call.out
    if "backward" in call.operator:
        used = (y.relative for y in call.inputs if y.name != "self")
        return sum(used) * out.norm, 0.0
    rows = x.size / x.shape[-1]
    typical = max(x.relative * out.norm, x.rms_error) + _accumulated(call, rows, out.norm)
    return typical, x.error * math.sqrt(rows)


def distance_loss(call: Computation) -> tuple[float, float]:
    """Squared or absolute differences: near convergence, nearly everything cancels."""
    pair = [x for x in call.inputs if x.name in ("self", "target")]
    if not pair:
        return math.inf, math.inf
    error, size = sum(x.error + call.roundoff * x.norm for x in pair), pair[0].size
    share = 1 / size if call.number("reduction", default=1.0) == 1 else 1.0
    if gradient := call.input("grad_output"):
        return gradient.relative * call.out.norm + 2 * share * gradient.peak * error, 0.0
    slope = 2 * math.sqrt(share * call.out.peak) if "mse" in call.operator else 1.0
    return _accumulated(call, size, call.out.norm), 2 * error * (slope + error * math.sqrt(share))


def fused_update(call: Computation) -> tuple[float, float]:
    """Dividing by the gradient's own size turns noise in tiny gradients into whole steps."""
    own = call.input(call.out.name)
    differs = any(x.error for x in call.inputs)
    return (own.error if own else 0.0), math.inf if differs else 0.0


# These allow a result at least the relative error of any of its factors.
MIXING = matrix_product, convolution, normalisation, normalisation_backward
FUSED = attention, normalisation, normalisation_backward
