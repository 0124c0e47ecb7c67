"""The error rule for operators of which only the tensors' sizes and norms are known.

benchmarks/custom_kernels.py measures its false alarms and the faults that it finds.
"""

import math

from trainprobe.numerics.operands import Computation, Operand, quotient
from trainprobe.numerics.rounding import SAFETY

# Solvers and recurrences multiply an error by anything. This is the most that is allowed for.
_MOST_GAIN = 8 * SAFETY
# Up to this relative error it is allowed without evidence, which covers all of fp32.
_ALWAYS = 0.005
_RANGE = 8.0  # of normally distributed elements, in deviations
_INSIDE = 6.0  # roundoffs: a scan that keeps its state in bf16 errs by up to 10 in all
_BOTH_RUNS = 2.0  # each of them rounds the terms that cancel


def generic(call: Computation, may_amplify: bool) -> tuple[float, float]:
    """Relative errors pass through, and grow where the tensors show a reason for it.

    `may_amplify`: the operator may be a solver or a recurrence, which they would not show.
    """
    out = call.out
    if not call.inputs:
        return 0.0, 0.0
    relative = math.hypot(*(x.relative for x in call.inputs))
    terms = max(x.size for x in call.inputs) / math.sqrt(out.size)
    inherited = relative + call.wide_roundoff * math.sqrt(terms)
    is_backward = any(x.is_gradient for x in call.inputs)
    most = _MOST_GAIN * (inherited + call.roundoff) * (1 + (is_backward or may_amplify))
    cancelled = _BOTH_RUNS * (_cancelled_gradient(call) if is_backward else _cancelled(call))
    shown = max(cancelled, _kinks(call) if is_backward else 0.0, _INSIDE * call.roundoff)
    shown = max(shown, _amplified(call, is_backward), _ALWAYS)
    extra = min(shown + may_amplify * _MOST_GAIN * inherited, most)
    if call.forward_gain:  # then the size of the terms is no guess
        extra = max(extra, cancelled)
    return inherited * out.norm, extra * out.norm


def _error(call: Computation, x: Operand) -> float:
    return math.hypot(x.relative, call.roundoff)


def _largest(call: Computation) -> list[Operand]:
    """Activations and their gradients, as opposed to weights and statistics."""
    size = max(x.size for x in call.inputs)
    return [x for x in call.inputs if 2 * x.size >= size]


def _amplified(call: Computation, is_backward: bool) -> float:
    """An exponential makes an absolute error a relative one, and so does taking off an offset.
    The gradient of a softmax does both."""
    errors = [0.0]
    for x in (each for each in _largest(call) if not each.is_gradient):
        size, offset = max(x.rms, 1.0), max(quotient(x.rms * _RANGE, x.high - x.low), 1.0)
        gain = _BOTH_RUNS * size * offset if is_backward else max(size, offset)
        errors.append(_error(call, x) * gain)
    return max(errors)


def _cancelled(call: Computation) -> float:
    """A small result is a scaled one, unless it is a sum or may be the difference of two inputs."""
    inputs = _largest(call)

    def may_cancel(x: Operand) -> bool:
        alike = (y for y in inputs if y.size == x.size and x.norm / 2 < y.norm < 2 * x.norm)
        return sum(1 for _ in alike) > 1 or x.size > _RANGE * call.out.size

    errors = (_error(call, x) * x.rms for x in inputs if may_cancel(x))
    return quotient(max(errors, default=0.0), call.out.rms)


def _cancelled_gradient(call: Computation) -> float:
    """Backward is linear in the gradient, and scales it as forward has scaled its input."""
    gain = call.forward_gain or max(
        [1.0, *(quotient(1, x.rms) for x in _largest(call) if x.norm and not x.is_gradient)]
    )
    terms = gain * max(x.norm for x in call.inputs if x.is_gradient)
    return quotient(max(_error(call, x) for x in call.inputs) * terms, call.out.norm)


def _kinks(call: Computation) -> float:
    """Where an input has crossed a kink or broken a tie, all of an element's gradient differs.
    Without zeros in the result, later sums have averaged that."""
    crossed = (x.relative for x in _largest(call) if not x.is_gradient)
    share = math.sqrt(max(crossed, default=0.0))
    # What the kernel itself rounds may tie or cross too.
    return max(_BOTH_RUNS * share, math.sqrt(call.roundoff)) if call.has_zeros else 0.75 * share
