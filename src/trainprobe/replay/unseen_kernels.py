"""Finds results that a kernel wrote without passing through the dispatcher."""

from collections.abc import Iterator

from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.culprits import source_line
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.operators import Role, lookup
from trainprobe.schema.records import COLLECTIVE, GRAD_ENABLED, NONE, VIEW, Origin
from trainprobe.schema.run import Step


def results_of_unseen_kernels(step: Step) -> Iterator[tuple[int, str]]:
    """The call that first reads each, and where that is."""
    graph, found = Graph(step, Catalogue()), set[int]()
    if step.is_dump or graph.is_compiled or not graph.by_kind[kinds.OPERATOR]:
        return
    state = {graph.calls[i].inputs[0] for kind in kinds.LISTINGS for i in graph.by_kind[kind]}
    arrays = {  # made in a module without gradients, and the forward call that they were made for
        call.inputs[0]: call.forward
        for call, role in zip(graph.calls, graph.ops, strict=True)
        if role.name == "lift_fresh" and call.module != NONE
        and not role.signature.traits & GRAD_ENABLED
    }  # fmt: skip
    for index, (call, role) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        signature = role.signature
        if role.is_unseen:
            yield index, f"{step.module_path(index) or 'the root'}{source_line(graph, index)}"
        for slot in role.read:
            # An operator may be handed memory to write into, or an operand that it ignores.
            if slot in signature.written and graph.is_garbage(call.inputs[slot]):
                continue
            if not graph.hashes[call.inputs[slot]] or signature.arguments.get("beta") == 0 == slot:
                continue
            value = _viewed(graph, call.inputs[slot])
            # Only an autograd Function gives an array a gradient, or returns one as a gradient.
            is_gradient = arrays.get(value, NONE) not in (NONE, call.forward)
            is_returned_array = value in arrays and (slot in signature.requires_grad or is_gradient)
            if value not in found and (is_returned_array or _is_unseen(graph, value, state)):
                found.add(value)
                yield index, f"{step.module_path(index) or 'the root'}{source_line(graph, index)}"


def _viewed(graph: Graph, value: int) -> int:
    while (maker := graph.producers[value]) != NONE:
        role = graph.ops[maker]
        if not (
            graph.calls[maker].inputs and (role.signature.traits & VIEW or role.name == "_to_copy")
        ):
            break
        value = graph.calls[maker].inputs[0]
    return value


def _is_unseen(graph: Graph, value: int, state: set[int]) -> bool:
    record, maker = graph.values[value], graph.producers[value]
    if record.origin == Origin.REFRESHED and record.sources:
        (before, *_), hashes = record.sources, graph.hashes
        writer = graph.producers[_viewed(graph, before)]
        is_delivered = writer != NONE and graph.ops[writer].signature.traits & COLLECTIVE
        # What comes from outside and changes, as a reused batch does, is data.
        is_computed = writer != NONE or before in state
        has_changed = bool(hashes[before]) and hashes[before] != hashes[value]
        return has_changed and is_computed and not is_delivered
    return maker != NONE and Role.ALLOCATES in lookup(graph.ops[maker].name).roles
