"""Measures how far an operator's exact result moves when its inputs are rounded.

A healthy kernel's result is the exact one for slightly other inputs, so this is what cancellation
and steep slopes entitle it to. It costs further runs of the reference, and is measured only for
results that fail without it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.elements import as_real
from trainprobe.operators import Role
from trainprobe.operators.entry import EXACT
from trainprobe.replay.accuracy import Comparison, Floats
from trainprobe.replay.invocation import Array, CannotRunError, Invocation
from trainprobe.replay.standards import ELEMENTWISE
from trainprobe.schema.dtypes import numpy_dtype, roundoff

# With this many, the chance that an element's sensitivity is read 20 times too low is 1e-14.
_TRIALS = 12
_SMALLEST_STEP = 2.0**-30  # well above the reference's own rounding

Reference = Callable[[Invocation], Array]


def refinements(
    call: Invocation, reference: Reference, comparison: Comparison, bad: NDArray[np.int64]
) -> Iterator[None]:
    """Each step gives `comparison` more of what the conditioning allows."""
    step = max(comparison.limits.roundoff, _SMALLEST_STEP)
    with suppress(CannotRunError), np.errstate(all="ignore"):
        if comparison.limits.standard in ELEMENTWISE:
            _by_element(call, reference, comparison, bad, step)
            yield
        else:
            yield from _at_random(call, reference, comparison, step)


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _by_element(
    call: Invocation,
    reference: Reference,
    comparison: Comparison,
    bad: NDArray[np.int64],
    step: float,
) -> None:
    """One input at a time, both ways, so that the jumps of floor and its like are seen."""
    at = None
    if comparison.limits.standard != EXACT and (few := _only_at(call, bad, comparison)):
        call, at = few, bad
    moves = np.zeros(comparison.reference.size if at is None else at.size)
    for slot, array in call.floats().items() if comparison.limits.standard != EXACT else ():
        nudged = (call.with_arrays({slot: widened(array) * (1 + s)}) for s in (step, -step))
        moves += np.maximum(*(comparison.distances(reference(each), at) for each in nudged)) / step
    shifts = np.zeros(moves.size)
    for variant in _with_rounded_scalars(call):
        shifts = np.maximum(shifts, comparison.distances(reference(variant), at))
    comparison.sensitivity, comparison.rounded_scalars = (
        _spread(x, at, comparison.reference.size) for x in (moves, 1.01 * shifts)
    )


def _only_at(call: Invocation, bad: NDArray[np.int64], comparison: Comparison) -> Invocation | None:
    """The same call on just the elements in question."""
    try:
        shape = np.broadcast_shapes(*(each.array.shape for each in call.inputs.values()))
    except ValueError:
        return None
    if not shape or np.prod(shape) != comparison.reference.size:
        return None
    where = np.unravel_index(bad, shape)
    return call.with_arrays(
        {
            slot: np.broadcast_to(each.array, shape)[where]
            for slot, each in call.inputs.items()
            if each.array.ndim
        }
    )


def _spread(values: Floats, at: NDArray[np.int64] | None, size: int) -> Floats:
    if at is None:
        return values
    whole = np.zeros(size)
    whole[at] = values
    return whole


def _with_rounded_scalars(call: Invocation) -> Iterator[Invocation]:
    """Kernels may first cast a scalar to the tensors' dtype, or to fp32."""
    types = {array.dtype.name for array in call.floats().values() if array.dtype.kind != "c"}
    for name in sorted({*types, "float32"} - {"float64"}):
        dtype = np.dtype(numpy_dtype(name))

        def rounded(value: Any, dtype: np.dtype[np.generic] = dtype) -> Any:
            is_cast = type(value) is float or (
                type(value) is int and Role.COMPARES in call.op.roles
            )
            return np.array(float(value)).astype(dtype).astype(float).item() if is_cast else value

        scalars = {
            slot: array.astype(dtype)
            for slot, array in call.floats().items()
            if not array.ndim and array.dtype.kind != "c"
            if roundoff(array.dtype.name) < roundoff(name)
        }
        variant = call.with_scalars(rounded).with_arrays(scalars)
        if scalars or variant.signature != call.signature:
            yield variant


def _at_random(
    call: Invocation, reference: Reference, comparison: Comparison, step: float
) -> Iterator[None]:
    wide = {slot: widened(array) for slot, array in call.floats().items()}
    chance, squares = np.random.default_rng(0), np.zeros(comparison.reference.size)
    together = np.zeros(squares.size)
    for trial in range(1, _TRIALS + 1 if wide else 0):
        nudged = {slot: _perturbed(array, step, chance) for slot, array in wide.items()}
        squares += np.square(comparison.distances(reference(call.with_arrays(nudged))) / step)
        if trial == 2:
            scaled = call.with_arrays({slot: array * (1 + step) for slot, array in wide.items()})
            together = _beyond_a_factor(comparison, reference(scaled)) / step
        comparison.sensitivity = np.sqrt(squares / trial) + together
        yield
    for variant in _with_rounded_scalars(call):
        comparison.rounded_scalars = comparison.distances(reference(variant))
        yield


def _perturbed(array: Array, step: float, chance: np.random.Generator) -> Array:
    """By random amounts, not only signs: two equal terms would cancel half of the time."""
    real = as_real(array)
    factors = chance.random(real.shape, np.float32) - np.float32(0.5)
    perturbed = real + real * (factors * np.float32(step * 12**0.5))
    return np.asarray(perturbed).reshape(-1).view(array.dtype).reshape(array.shape)


def downcasts_its_inputs(
    call: Invocation, reference: Reference, expected: Array, unit: float
) -> bool:
    """Whether a result follows a coarse change of the inputs, but none well below `unit`."""
    chance = np.random.default_rng(0)

    def moved(step: float) -> int:
        nudged = {slot: _perturbed(widened(x), step, chance) for slot, x in call.floats().items()}
        other = reference(call.with_arrays(nudged))
        if other.shape != expected.shape:
            return 0
        return int(np.count_nonzero((other != expected) & (expected == expected)))

    with suppress(CannotRunError), np.errstate(all="ignore"):
        fine = moved(unit / 64)
        # An input that lies on a tie is rounded the other way.
        return 100 * fine < expected.size and 100 * fine < moved(2.0**-5)
    return False


def _beyond_a_factor(comparison: Comparison, other: Array) -> Floats:
    """Rounding an intermediate, such as a score, moves all its terms together. Where that only
    scales the result, as in a sum, it is no reason for a wider limit."""
    ours, theirs = comparison.reference, as_real(other).reshape(-1)
    if comparison.number is None or ours.size != theirs.size:
        return comparison.distances(other)
    usable = np.isfinite(ours) & np.isfinite(theirs)
    energy = np.square(ours[usable]).sum()
    factor = (ours[usable] * theirs[usable]).sum() / energy if energy and ours.size > 1 else 1.0
    return comparison.distances(theirs / factor if 0.5 < factor < 2 else theirs)
