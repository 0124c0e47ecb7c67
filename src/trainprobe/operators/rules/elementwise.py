"""Error rules for operators that work element by element, or only move elements."""

import math

from trainprobe.numerics.operands import Computation, Operand, quotient

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}


def moves(call: Computation) -> tuple[float, float]:
    return math.hypot(*(x.error for x in call.inputs)), 0.0


def adds(call: Computation) -> tuple[float, float]:
    """Errors add, however far the values cancel."""
    alpha = abs(call.number("alpha", "weight", default=1.0))
    scaled = "self" if call.operator == "rsub" else "other"
    parts = []
    for x in call.inputs:
        factor = alpha if x.name in (scaled, "end", "tensors1") else 1.0
        if x.name == "weight":  # lerp's, which multiplies the distance between the others
            factor = sum(y.peak for y in call.inputs if y is not x)
        rounded = call.roundoff * x.norm if factor != 1 else 0.0
        parts.append(factor * (x.error + rounded) * x.spread_to(call.out))
    scalar = call.number("other", "scalar", default=0.0)
    if abs(scalar) < 1e4:  # larger ones are mask fills, which sketches leave out
        parts.append(call.roundoff * abs(scalar) * math.sqrt(call.out.size))
    return math.hypot(*parts), 0.0


def selects(call: Computation) -> tuple[float, float]:
    """All of the error may lie in the chosen elements, and each may be chosen many times."""
    x, out = call.inputs[0], call.out
    typical = max(x.relative * out.norm, x.rms_error * math.sqrt(out.size))
    repeats = out.size / (out.shape[-1] if call.operator == "embedding" else 1)
    return typical, x.error * math.sqrt(repeats)


def _product(factors: list[Operand], out: Operand, size: float) -> tuple[float, float]:
    """`size` is the norm of the product, or 0 where only that of a larger sum is known."""
    typical = extra = 0.0
    for x in factors:
        others = [other for other in factors if other is not x]
        error = x.error * x.spread_to(out)
        typical += max(x.relative * size, error * math.prod(other.rms for other in others))
        extra += error * math.prod(other.peak + other.error for other in others)
    return typical, extra


def multiplies(call: Computation) -> tuple[float, float]:
    if len(call.inputs) == 1:
        x = call.inputs[0]
        factor = abs(call.number("other", "scalar", "scale", default=math.nan))
        if math.isnan(factor):  # a mask or integers
            return max(x.relative * call.out.norm, x.error * x.spread_to(call.out)), 0.0
        return max(x.relative * call.out.norm, factor * x.error), 0.0
    return _product(call.inputs, call.out, call.out.norm)


def _quotient(top: Operand | None, bottom: Operand, out: Operand) -> float:
    """Nothing bounds a quotient whose divisor may be near zero: this is what Adam does."""
    least = max(bottom.least - bottom.error, bottom.least / 2)
    peak = quotient(top.peak if top else out.peak * least, least) if bottom.error else 0.0
    above = top.error * top.spread_to(out) if top else 0.0
    return quotient(above + bottom.error * bottom.spread_to(out) * peak, least)


def divides(call: Computation) -> tuple[float, float]:
    top, bottom = call.input("self"), call.input("other")
    if call.arguments.get("rounding_mode"):
        return steps(call)
    typical = sum(x.relative for x in call.inputs) * call.out.norm
    if bottom is None:
        divisor = abs(call.number("other", "scalar", "scalars", default=1.0))
        return max(typical, quotient(call.inputs[0].error, divisor)), 0.0
    return typical, _quotient(top, bottom, call.out)


def adds_product(call: Computation) -> tuple[float, float]:
    base, first, second = call.input("self"), call.input("tensor1"), call.input("tensor2")
    if not (base and first and second):
        return math.inf, math.inf
    value, out = abs(call.number("value", "scalars", default=1.0)), call.out
    kept = base.error * base.spread_to(out) + call.roundoff * base.norm
    if call.operator == "addcmul":
        typical, extra = _product([first, second], out, 0.0)
    else:
        size = quotient(first.norm * first.spread_to(out), second.rms)
        typical, extra = (first.relative + second.relative) * size, _quotient(first, second, out)
    return kept + value * typical, value * extra


def raises(call: Computation) -> tuple[float, float]:
    x, out = call.inputs[0], call.out
    power = _EXPONENTS.get(call.operator) or call.number("exponent", default=math.nan)
    if math.isnan(power):  # the exponent is a tensor: this is an exponential
        base = abs(call.number("self", default=x.peak)) or 1.0
        slope = max(abs(math.log(base)), 1.0, call.inputs[-1].peak)
        error = sum(y.error * y.spread_to(out) + call.roundoff * y.norm for y in call.inputs)
        return slope * error * out.rms, slope * error * out.peak
    typical = abs(power) * x.relative * out.norm
    if not x.error:
        return typical, 0.0
    if power >= 1:
        return typical, power * (x.peak + x.error) ** (power - 1) * x.error
    if power > 0:
        return typical, x.error**power * x.size ** ((1 - power) / 2)
    return typical, quotient(2 * abs(power) * x.error, x.least ** (1 - power))


def exponential(call: Computation) -> tuple[float, float]:
    x, out = call.inputs[0], call.out
    shift = 1.0 if call.operator == "expm1" else 0.0
    return x.rms_error * (out.rms + shift) * math.sqrt(out.size), 2 * x.error * (out.peak + shift)


def logarithm(call: Computation) -> tuple[float, float]:
    x = call.inputs[0]
    least = x.low + 1 if call.operator == "log1p" else x.least
    return x.relative * math.sqrt(x.size), quotient(2 * x.error, max(least, 0.0))


def smooth(call: Computation) -> tuple[float, float]:
    """Slopes near 1 at most. Kernels round intermediate values as large as the argument."""
    x = call.inputs[0]
    error = math.hypot(*(y.error * y.spread_to(call.out) for y in call.inputs))
    return error + call.roundoff * min(x.norm, math.sqrt(x.size)), 0.0


def smooth_backward(call: Computation) -> tuple[float, float]:
    gradient, x = call.inputs[0], call.inputs[-1]
    typical = gradient.error + x.error * gradient.rms + call.roundoff * gradient.norm
    return typical, 2 * x.error * gradient.peak


def _flips(x: Operand) -> float:
    """How many elements an error moves across a threshold; one, at least."""
    return min(1 + x.size * x.relative, x.size) if x.error else 0.0


def step_backward(call: Computation) -> tuple[float, float]:
    """Where the forward value has crossed the kink, all of that element's gradient differs."""
    gradient, x = call.inputs[0], call.inputs[-1]
    typical = gradient.error + math.sqrt(x.relative) * gradient.norm
    return typical, math.sqrt(_flips(x)) * gradient.peak


def thresholds(call: Computation) -> tuple[float, float]:
    """An element that crosses the threshold jumps to the value that replaces it."""
    x = call.inputs[0]
    jump = abs(call.number("value", default=0.0) - call.number("threshold", default=0.0))
    return x.error + jump * math.sqrt(x.relative * x.size), jump * math.sqrt(_flips(x))


def steps(call: Computation) -> tuple[float, float]:
    error = max(x.relative for x in call.inputs)
    return math.sqrt(error) * call.out.norm, math.inf if error else 0.0


def dropout(call: Computation) -> tuple[float, float]:
    gain = call.number("scale", default=quotient(1, 1 - call.number("p", default=0.0)))
    return gain * call.inputs[0].error, 0.0
