"""Makes a failing call smaller for as long as it still fails."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trainprobe.replay.examination import Examination
from trainprobe.replay.invocation import Invocation

_SECONDS = 60.0
_SHAPE_ARGUMENTS = ("size", "shape", "input_sizes", "normalized_shape", "bias_sizes")
Judge = Callable[[Invocation], Examination]


def shrink(found: Examination, judge: Judge) -> Examination:
    """`judge` must refuse a call that is not valid."""
    deadline = time.monotonic() + _SECONDS
    while found.call is not None:
        for smaller in _halves(found.call):
            if time.monotonic() > deadline:
                return found
            attempt = judge(smaller)
            # A failure at the edge of its limit would not show on the next machine.
            clear = attempt.excess >= min(found.excess, 1.5)
            same = attempt.check.standard == found.check.standard
            # A NaN that only the smaller call makes, as a variance of one does, is another fault.
            same &= math.isinf(attempt.excess) == math.isinf(found.excess)
            if attempt.check.result == "failed" and clear and same:
                found = attempt
                break
        else:
            break
    return found


def _halves(call: Invocation) -> Iterator[Invocation]:
    """Axes of one length are usually the same axis. Where they are not, try each pair and each."""
    axes: dict[int, list[tuple[int, int]]] = {}
    for slot, each in call.inputs.items():
        for axis, length in enumerate(each.array.shape):
            if length > 1:
                axes.setdefault(length, []).append((slot, axis))
    for length, alike in sorted(axes.items(), reverse=True):
        groups = [alike]
        if 1 < len(alike) <= 4:
            groups += [[a, b] for i, a in enumerate(alike) for b in alike[:i] if len(alike) > 2]
            groups += [[each] for each in alike]
        for group in groups:
            for part in slice((length + 1) // 2), slice(length // 2, None):
                yield _cut(call, group, length, part)


def _cut(call: Invocation, group: list[tuple[int, int]], length: int, part: slice) -> Invocation:
    inputs = dict(call.inputs)  # strides stay as they were: they may be the cause
    for slot, axis in group:
        array = inputs[slot].array[(slice(None),) * axis + (part,)]
        inputs[slot] = replace(inputs[slot], array=np.ascontiguousarray(array))
    shorter = len(range(length)[part])
    arguments = {
        name: [shorter if item == length else item for item in value]
        if name in _SHAPE_ARGUMENTS and isinstance(value, list)
        else value
        for name, value in call.signature.arguments.items()
    }
    return replace(call.with_arguments(arguments), inputs=inputs)
