"""Finds the calls whose results depend on the batch by design."""

from typing import NamedTuple

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.operators.draws import is_draw
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import GUEST, NONE


class Mixing(NamedTuple):
    cause: Cause
    reason: str
    advice: str


def mixing_of(graph: Graph, scope: int | None = None) -> Mixing | None:
    """Among a module call's own operators, or anywhere in the step's models."""
    modules = graph.step.tables.modules
    for call in graph.calls_where(lambda op: op.kind in (kinds.ENTER, kinds.OPERATOR)):
        record, op = graph.calls[call], graph.ops[call]
        is_own = scope is None or scope == (call if op.kind == kinds.ENTER else record.scope)
        if not is_own or record.module == NONE or record.phase != phases.FORWARD:
            continue
        arguments, module = op.signature.arguments, modules[record.module]
        if op.kind == kinds.OPERATOR:
            draws: object = is_draw(op.signature)
            normalises = "batch_norm" in op.name and arguments.get("training")
        else:
            is_training = arguments.get("self.training") and graph.counted_kind != kinds.OPERATOR
            draws = is_training and "Dropout" in module.class_name and module.settings.get("p")
            normalises = is_training and "BatchNorm" in module.class_name
        name = f"{call_name(graph, call).removesuffix(' input')} in {module.path or 'the root'}"
        if draws:
            reason = f"{name} draws random numbers, which fall on other elements in another batch"
            return Mixing(
                Cause.RANDOM, reason, "Record both runs with dropout=False (--no-dropout)."
            )
        if normalises:
            reason = f"{name} takes its statistics from the batch"
            advice = "Give it the same batches, or put it in evaluation mode in both runs."
            return Mixing(Cause.BATCHING, reason, advice)
    return None


def sees_choices(graph: Graph) -> bool:
    return bool(graph.by_kind[kinds.OPERATOR]) and all(x.topic != GUEST for x in graph.step.notes)


def has_experts_beside(graph: Graph, module: int) -> bool:
    """Experts are many weights of one shape, or one weight with a dimension for them."""
    modules = graph.step.tables.modules
    around = modules[max(modules[module].parent, 0)].path
    shapes = [
        graph.elements[graph.calls[call].inputs[0]].shape
        for call in graph.weights
        if not around or f"{graph.step.module_path(call)}.".startswith(f"{around}.")
    ]
    return any(len(each) == 3 or (len(each) == 2 and shapes.count(each) > 4) for each in shapes)


def may_route(graph: Graph, module: int) -> bool:
    """Whether rounding may have sent other tokens through this module, or the ones after it."""
    if not sees_choices(graph):
        parent = graph.step.tables.modules[module].parent
        return any(has_experts_beside(graph, each) for each in (module, max(parent, 0)))
    choices = graph.calls_where(lambda op: op.name in ("topk", "argmax"))
    return any(graph.calls[call].module != NONE for call in choices)
