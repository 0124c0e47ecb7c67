"""Hides the fingerprints of flat buffers that a trainer has padded with uninitialised memory.

ZeRO-3 does so to the gradients that it reduces. What it cuts out of them again is compared.
"""

import math
from dataclasses import replace

import numpy as np

from trainprobe.schema.columns import Columns
from trainprobe.schema.records import COLLECTIVE, NONE, VIEW, Origin, Phase
from trainprobe.schema.run import Step

_MOST_PADDING = 4096  # elements: fewer than the ranks that share a tensor


def without_padding(step: Step, columns: Columns) -> Columns:
    if not step.transfers:
        return columns
    is_garbage = (columns.origin == Origin.UNINITIALISED) & (columns.fingerprint_length > 0)
    if not is_garbage.any():
        return columns
    producers = columns.producers()
    for value in np.flatnonzero(is_garbage).tolist():  # others are parts of a buffer, half filled
        maker = int(producers[value])
        is_garbage[value] = maker != NONE and step.signature(maker).name == "aten.empty"
    readers = np.unique(columns.inputs.owners()[is_garbage[columns.inputs.items]]).tolist()
    joins = {
        call: padding
        for call in readers
        if step.signature(call).name == "aten.cat" and columns.phase[call] >= Phase.BACKWARD
        if (padding := [value for value in step.calls[call].inputs if is_garbage[value]])
        if all(math.prod(step.spec(value).shape) < _MOST_PADDING for value in padding)
    }
    padded = {value for padding in joins.values() for value in padding}
    for index in range(min(joins, default=len(step.calls)), len(step.calls)):
        call, signature = step.calls[index], step.signature(index)
        padded.update(v for v in call.inputs if not padded.isdisjoint(step.values[v].sources))
        keeps_it = signature.written or signature.traits & (VIEW | COLLECTIVE)
        keeps_it = keeps_it or signature.name in ("aten.cat", "aten._to_copy")
        if signature.name in ("aten.narrow", "aten.slice"):  # it may hand back the same value
            padded.difference_update(call.outputs)
        elif keeps_it and not padded.isdisjoint(call.inputs):
            padded.update(call.outputs)
    if not padded:
        return columns
    lengths = columns.fingerprint_length.copy()
    lengths[list(padded)] = 0
    return replace(columns, fingerprint_length=lengths)
