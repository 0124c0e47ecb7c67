"""Places a finding on compiled code, whose operators were not recorded."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import (
    COMPILED_GRADIENT,
    INSIDE_COMPILED,
    NONE,
    RANDOM,
    Kind,
    Phase,
    Signature,
)


def compiled_exits(graph: Graph) -> list[int]:
    """The EXIT calls of modules that ran compiled code, or ran inside it."""
    exits = graph.by_kind[Kind.EXIT]
    return [i for i in exits if graph.ops[i].signature.arguments.get("self.compiled")]


def gradient_taps(graph: Graph) -> list[int]:
    """The calls that look at a gradient inside compiled code, as backward has reached them."""
    hooks = graph.by_kind[Kind.BOUNDARY_GRADIENT]
    return [i for i in hooks if graph.ops[i].name.startswith(COMPILED_GRADIENT)]


def unit_of_gradient(graph: Graph, tap: int) -> int:
    """The EXIT call of the module whose backward has completed the gradient at `tap`, or NONE.

    That is the innermost module that was handed the tensor. Where several were, side by side,
    or none, it is the one around them.
    """
    edge, calls = graph.calls[tap].forward, graph.calls
    name = graph.ops[tap].name.removeprefix(COMPILED_GRADIENT)
    if edge == NONE or (value := graph.results(edge).get(name)) is None:
        return NONE

    def around(call: int) -> list[int]:
        return [] if call == NONE else [*around(calls[call].scope), call]

    def edges(kind: Kind) -> list[int]:
        hashes, model_call = graph.hashes, around(edge)[0]
        found = (
            i for i in graph.by_kind[kind] if hashes[value] in (hashes[v] for v in calls[i].inputs)
        )
        return [index for index in found if graph.encloses(model_call, index)]

    paths = [around(index) for index in edges(Kind.ENTER)]
    paths = [x for x in paths if not any(len(y) > len(x) and y[: len(x)] == x for y in paths)]
    paths = paths or [around(index)[:-2] for index in edges(Kind.EXIT)]
    common = [each[0] for each in zip(*paths, strict=False) if len(set(each)) == 1]
    exits = (i for i in graph.by_kind[Kind.EXIT] if common and calls[i].scope == common[-1])
    return next(exits, NONE)


def backward_unit(
    graph: Graph, units: list[int], reader: int, is_bad: Callable[[int], bool]
) -> int:
    """The last of `units` that holds a bad gradient, which backward has reached first.

    Without one, the first that follows the forward call behind `reader`.
    """
    modules, by_module = graph.step.tables.modules, {graph.calls[i].module: i for i in units}
    found = []
    for call in (graph.calls[index] for index in graph.by_kind[Kind.GRADIENT]):
        module = call.module if is_bad(call.inputs[0]) else NONE
        while module != NONE and module not in by_module:
            module = modules[module].parent
        if module != NONE:
            found.append(by_module[module])
    later = [unit for unit in units if unit > graph.calls[reader].forward] or units or [reader]
    return max(found, key=lambda unit: graph.calls[unit].scope, default=later[0])


def compiled_culprit(
    graphs: Sequence[Graph], unit: int, reader: int, cause: Cause, reason: str, **facts: object
) -> Culprit:
    """`reader` is the call that first shows what `unit` has made, in the last of `graphs`."""
    graph = graphs[-1]
    phase = max(graph.calls[reader].phase, Phase.FORWARD)
    culprit = make_culprit(graph, unit, cause, reason, phase, **facts)  # type: ignore[arg-type]
    return replace(
        culprit,
        module=culprit.module.removesuffix("_orig_mod").removesuffix("."),
        op=f"compiled {phase.label}",
        call=reader,
        advice=_advice(graphs),
    )


def _advice(graphs: Sequence[Graph]) -> str:
    notes = (note for graph in graphs for note in graph.step.notes if note.topic == "compiled")
    start = "Record with inside_compiled=True (--inside-compiled) to see the modules inside, or run"
    text = (
        f"{'Run' if all(note.text == INSIDE_COMPILED for note in notes) else start} this part "
        "uncompiled to see its operators. If it agrees then, the compiler is at fault."
    )
    signatures = (op.signature for graph in graphs for op in graph.distinct_ops.values())
    if any(each.traits & RANDOM and _drops_out(each) for each in signatures):
        text += " Compiled dropout draws other random numbers: use --no-dropout."
    return text


def _drops_out(signature: Signature) -> bool:
    is_mask = "dropout" in signature.name or "bernoulli" in signature.name
    return is_mask or bool(signature.arguments.get("dropout_p"))
