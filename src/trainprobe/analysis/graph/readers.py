"""Finds the calls that read a value."""

import numpy as np

from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.schema.columns import Ints


@structural
def _by_value(graph: Graph) -> tuple[Ints, Ints]:
    inputs = graph.columns.inputs
    order = np.argsort(inputs.items, kind="stable")
    return inputs.items[order], inputs.owners()[order]


def readers_of(graph: Graph, value: int) -> list[int]:
    """In order. Views and copies are readers too."""
    values, calls = _by_value(graph)
    start, end = np.searchsorted(values, np.array([value, value + 1], values.dtype))
    return list(dict.fromkeys(calls[start:end].tolist()))
