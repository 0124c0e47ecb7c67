"""Places a finding on compiled code, whose operators were not recorded."""

from collections.abc import Callable

from msgspec.structs import replace

from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, Kind, Phase

_ADVICE = (
    "Record with inside_compiled=True (--inside-compiled) to see the modules inside, or run this "
    "part uncompiled to see its operators. If it agrees then, the compiler is at fault: try "
    "backend='aot_eager'. Compiled dropout draws other random numbers: use --no-dropout."
)


def compiled_exits(graph: Graph) -> list[int]:
    """The EXIT calls of modules that ran compiled code, or ran inside it."""
    exits = graph.by_kind[Kind.EXIT]
    return [i for i in exits if graph.ops[i].signature.arguments.get("self.compiled")]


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
    graph: Graph, unit: int, reader: int, cause: Cause, reason: str, **facts: object
) -> Culprit:
    """`reader` is the call that first shows what `unit` has made."""
    phase = max(graph.calls[reader].phase, Phase.FORWARD)
    culprit = make_culprit(graph, unit, cause, reason, phase, **facts)  # type: ignore[arg-type]
    return replace(
        culprit,
        module=culprit.module.removesuffix("_orig_mod").removesuffix("."),
        op=f"compiled {phase.label}",
        call=reader,
        advice=_ADVICE,
    )
