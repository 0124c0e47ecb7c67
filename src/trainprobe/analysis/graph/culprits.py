"""Turns a call and a cause into what users read."""

import glob
import math
import shlex

from msgspec.structs import replace

from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.kinds import LISTINGS
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import Run
from trainprobe.schema.source_lines import location

ADVICE = {
    Cause.INPUT: "Compare the data pipelines: tokenizer, sampler order, augmentation and seeds.",
    Cause.WEIGHTS: "Load both runs from one checkpoint, and check how this weight is converted.",
    Cause.SETTING: "Find where this value is configured, and set it as in the reference.",
    Cause.CODE: "Read this line beside the reference's.",
    Cause.PRECISION: "Compute this in the higher precision; check casts and autocast regions.",
    Cause.LAYOUT: "Check the transposes, reshapes, strides and head order that lead here.",
    Cause.FACTOR: "Look for a missing or doubled scale, or a sum where the other run averages.",
    Cause.RANDOM: "Seed both runs (seed_everything, --seed). Devices draw different numbers from "
    "one seed: record both with --random-on-cpu or --no-dropout, or the reference with "
    "--save-start and the suspect with --start-from.",
    Cause.ALIASING: "Tie or copy the tensor as the reference does; look for a write in place.",
    Cause.REQUIRES_GRAD: "Look for detach(), no_grad, .data or requires_grad_(False).",
    Cause.ACCUMULATION: "Call zero_grad() at the same points in both runs.",
    Cause.OPERATOR: "Record with check=True, then run `trainprobe check` and `trainprobe repro`.",
    Cause.UNRECORDED: "Record this part again with depth='operators' and without filters.",
    Cause.COLLECTIVE: "All ranks of a group must make the same collectives in the same order, and "
    "wait for each before they use its result. Look for code that depends on the rank or its data.",
    Cause.REPLICA: "Look for a gradient that is not reduced, a weight that is not broadcast at the "
    "start, or code that writes to it on some ranks only.",
    Cause.RAISED: "The call's inputs are kept: see `trainprobe show`.",
    Cause.NAN: "Guard this call's inputs: clamp them, add an epsilon, or leave out empty rows.",
    Cause.OVERFLOW: "Scale this down, or compute it in a dtype with more range.",
    Cause.STALE: "Compute this value anew, or drop its cache, whenever what it comes from changes.",
    Cause.REPEATED: "Make this update once a step. Look for a recomputation or a second call.",
    Cause.BROADCAST: "Give both operands the same shape, with squeeze or unsqueeze.",
    Cause.LOST_STATE: "Restore the optimizer's state, and look for code that makes it anew.",
    Cause.MISSING_COLLECTIVE: "Reduce or gather this over the same ranks as the reference does.",
    Cause.EQUAL_SEEDS: "Give each rank a seed of its own, such as seed + rank.",
    Cause.UPDATE_RULE: "Read the optimizer's formula beside the reference's.",
    Cause.LOST_UPDATES: "Keep fp32 master weights, or use Kahan summation or stochastic rounding.",
    Cause.SATURATION: "Take the scale from the largest magnitude of the tensor as it is now.",
    Cause.LOSS_SCALING: "Unscale the gradients once, before anything reads their size.",
    Cause.CLIPPING: "Clip after the gradients are unscaled and reduced, and before the update, by "
    "their norm over all ranks.",
    Cause.BATCHING: "Look for what depends on the batch there: a mask, positions, a cache or a "
    "statistic. If nothing does, give both runs the same batch, and compare their operators.",
}
_OF_DUMPS = "Record both runs with `trainprobe run`, which sees every operator and its dataflow."
_OF_UNSEEN_KERNELS = (
    "This line launches a kernel outside the dispatcher. Test it against plain PyTorch."
)
_OBSERVED = {
    Kind.ENTER: "input",
    Kind.EXIT: "output",
    Kind.BOUNDARY_GRADIENT: "gradient",
    Kind.OPTIMIZER: "step",
}


def call_name(graph: Graph, index: int) -> str:
    if graph.step.labels and graph.step.labels[index]:
        return graph.step.labels[index]
    signature = graph.ops[index].signature
    if signature.kind in (Kind.GRADIENT, Kind.SAVED_GRADIENT):
        return f"{signature.name}.grad"
    if signature.kind == Kind.BOUNDARY_GRADIENT:
        return "gradient"
    suffix = _OBSERVED.get(signature.kind)
    return f"{signature.name} {suffix}" if suffix else signature.name


def source_line(graph: Graph, call: int) -> str:
    """To be added to a sentence. Empty if the call has none."""
    stack = graph.step.stack(call)
    return f" at {location(stack[0].file, stack[0].line)}" if stack else ""


def tensor_pattern(graph: Graph, index: int, module: str) -> str:
    """The narrowest value of `tensors=` that takes in a call."""
    op = graph.ops[index]
    if op.kind in LISTINGS:
        return glob.escape(f"{module}.{op.name}" if module else op.name)
    if module:
        return glob.escape(module)
    return op.signature.name if op.kind == Kind.OPERATOR else "*"


def _saving_options(graph: Graph, index: int, module: str) -> str:
    pattern = shlex.quote(tensor_pattern(graph, index, module))
    return f"--steps {graph.step.number} --ranks {graph.step.rank} --tensors {pattern}"


def make_culprit(
    graph: Graph,
    index: int,
    cause: Cause,
    reason: str,
    phase: Phase | None = None,
    saved: bool = True,
    **facts: object,
) -> Culprit:
    """`saved` says whether the tensors around the call are in the run already."""
    step, call = graph.step, graph.calls[index]
    module = call.module
    if graph.ops[index].kind == Kind.ENTER and call.phase != Phase.INPUT:
        # What is handed to a module is the caller's doing.
        module = NONE if call.scope == NONE else graph.calls[call.scope].module
    record = None if module == NONE else step.tables.modules[module]
    stack = step.stack(index)
    # Launchers and trainers add dozens of frames beneath the user's own.
    shown = [place for depth, place in enumerate(stack) if depth < 6 or not place.installed]
    for name in ("error_in", "error_out", "bound"):
        if isinstance(number := facts.get(name), float) and not math.isfinite(number):
            facts[name] = None
    if isinstance(bound := facts.get("bound"), float):
        if bound < roundoff(str(facts.get("precision", "float64"))):
            facts["precision"] = ""  # nothing on the way here was computed in that dtype
    return Culprit(
        module=record.path if record else "",
        phase=(call.phase if phase is None else phase).label,
        op=call_name(graph, index),
        file=stack[0].file if stack else None,
        line=stack[0].line if stack else None,
        step=step.number,
        rank=step.rank,
        reason=reason,
        kind=cause.value,
        source=stack[0].text if stack else "",
        stack=tuple(f"{place.file}:{place.line} in {place.function}" for place in shown),
        model=record.model if record else 0,
        call=index,
        advice=_OF_DUMPS
        if step.is_dump and cause in (Cause.OPERATOR, Cause.UNRECORDED)
        else _OF_UNSEEN_KERNELS
        if graph.ops[index].is_unseen and cause == Cause.OPERATOR
        else ADVICE[cause],
        save_with=""
        if saved or step.is_dump
        else _saving_options(graph, index, record.path if record else ""),
        **facts,  # type: ignore[arg-type]
    )


def culprit_at(
    run: Run,
    step: int,
    rank: int,
    call: int,
    cause: Cause,
    reason: str,
    blamed_rank: int | None = None,
    **facts: object,
) -> Culprit:
    """For a call that is known from a summary. `blamed_rank` may be one that failed to make it."""
    graph = Graph(run.step(rank, step), Catalogue())
    culprit = make_culprit(graph, call, cause, reason, **facts)  # type: ignore[arg-type]
    return culprit if blamed_rank in (None, rank) else replace(culprit, rank=blamed_rank, call=NONE)
