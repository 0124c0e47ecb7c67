"""Finds the precision that a run was meant to have."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.op_info import OpInfo
from trainprobe.operators import Role
from trainprobe.schema.columns import Mask
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import GRAD_ENABLED, NONE

if TYPE_CHECKING:
    from trainprobe.analysis.graph.dataflow import Graph


def chosen_dtype(graph: "Graph") -> str:
    """The dtype of most matrix products in forward. Where forward was not recorded, a later phase
    stands in for it."""
    order = phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER
    usual = (_usual_dtype(graph, graph.columns.phase == phase) for phase in order)
    found = [next(filter(None, usual), "float32")]
    # An evaluation outside autocast may make most of the products, but the training is the choice.
    if not (is_trained := _in_trained_model_call(graph)).all():
        found.append(_usual_dtype(graph, is_trained & (graph.columns.phase == phases.FORWARD)))
    # So may adapters in fp32, but the model around them is the choice.
    stored = Counter[str]()
    for element in (graph.elements[graph.calls[call].inputs[0]] for call in graph.weights):
        stored[element.dtype] += element.size
    found += [x for x in ("bfloat16", "float16") if 2 * stored[x] > stored.total()]
    return max(filter(None, found), key=roundoff)


def _in_trained_model_call(graph: "Graph") -> Mask:
    """For each call, whether the latest call of a model began with gradients enabled."""
    is_entry = graph.by_call(lambda op: op.kind == kinds.ENTER, bool)
    is_entry &= graph.columns.scope == NONE
    has_gradients = graph.by_call(lambda op: bool(op.signature.traits & GRAD_ENABLED), bool)
    return np.asarray(np.append(True, has_gradients[is_entry])[np.cumsum(is_entry)])


def _usual_dtype(graph: "Graph", among: Mask) -> str:
    columns, computing = graph.columns, (kinds.OPERATOR, kinds.EXIT, graph.counted_kind)
    chosen = among & graph.by_call(lambda op: op.kind in computing and not op.is_copy, bool)
    is_heavy, first = graph.by_call(_is_heavy, bool), np.full(len(chosen), NONE, np.int32)
    for values in columns.inputs, columns.outputs:
        has_any = values.lengths() > 0
        first[has_any] = values.items[values.starts[:-1][has_any]]
    # Attention's own products are in fp32 on its plain path, whatever the model's are.
    is_batched = graph.by_call(lambda op: op.name == "bmm", bool)
    if (is_heavy & ~is_batched & chosen).any():
        chosen &= ~is_batched
    heavy, others = Counter[str](), Counter[str]()
    for counts, calls in (heavy, is_heavy), (others, ~is_heavy):
        for spec, count in Counter(columns.spec[first[calls & chosen & (first >= 0)]].data).items():
            element = graph.distinct_elements[spec]
            # Autocast leaves complex products alone, so they show no choice.
            if element.is_float and not element.dtype.startswith("complex"):
                counts[element.dtype] += count
    counts = heavy or others
    # Where only modules are seen, autocast shows in the third or so that multiply matrices.
    needed = counts.total() / (2 if heavy else 4)
    for dtype in sorted(counts, key=roundoff, reverse=True):
        needed -= counts[dtype]
        if needed < 0:
            return dtype
    return ""


def _is_heavy(op: OpInfo) -> bool:
    # Autocast on a CPU leaves products with a vector in fp32, and a spectral norm has many.
    # A quantised product returns whatever dtype it is asked for.
    multiplies = op.roles & (Role.MATRIX_PRODUCT | Role.CONVOLUTION)
    return bool(multiplies) and op.name not in ("mv", "dot", "_scaled_mm", "_int_mm")
