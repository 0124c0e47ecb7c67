"""Small numbers that are lost beside large ones: updates, positions and the terms of a sum."""

import math

import numpy as np

from trainprobe.analysis.diagnose.rule import Finding, Harm, Refuted, Results, Unapplied, rule
from trainprobe.analysis.diagnose.rules.gradients import update_call
from trainprobe.analysis.diagnose.rules.optimizer import named
from trainprobe.analysis.diagnose.training_step import TrainingStep, Weight
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.numerics.samples import elements
from trainprobe.operators import Role
from trainprobe.schema.dtypes import is_discrete, roundoff
from trainprobe.schema.numerals import percent
from trainprobe.schema.records import GRADIENT, NONE, RANDOM, WEIGHT

_SHORT = roundoff("float16")  # and coarser
# At the usual rate for fine-tuning in bf16, 5e-5, over half of the elements move. At 1e-5, a sixth.
_LEAST_MOVING = 1 / 3
_LOST_ANGLE = 0.5  # radians, by which neighbouring positions differ at most twice
_LONG_SUM, _LOST_SHARE = 32, 0.1
_LOOK_BACK = 24  # values between an angle and its positions


def _rates(step: TrainingStep) -> list[float]:
    settings = (step.graph.ops[x].signature.arguments for x in step.graph.by_kind[kinds.OPTIMIZER])
    return [
        rate
        for each in settings
        for name, rate in each.items()
        if name.endswith(".lr") and isinstance(rate, int | float)
    ]


@rule(
    Harm.LEARNS_NOTHING,
    "Keep the weights in fp32 under autocast, or use master weights, Kahan summation or stochastic "
    "rounding. Check the learning rate.",
    steps=2,
)
def updates_lost(step: TrainingStep) -> Results:
    """Most weights stay as they are, though they have gradients."""
    graph, rates, before = step.graph, _rates(step), step.previous
    found = [(x, share) for x in step.trained if (share := _moving_share(step, x)) is not None]
    if step.end.skipped or any(graph.has_nonfinite(each.gradient) for each in step.trained):
        yield Unapplied("every recorded update was skipped for an overflow, or was not finite")
        return
    if any(rates) and not all(rates):  # a rate of 0 freezes a group
        found = [(each, share) for each, share in found if share]
    if not found:
        return
    sizes = [graph.elements[each.value].size for each, _ in found]
    moving = float(np.average([share for _, share in found], weights=sizes))
    still = [x for x, share in found if not share and graph.elements[x.value].roundoff >= _SHORT]
    yield from (Refuted(each.key) for each, share in found if share)
    if _searches(step):
        yield Refuted("none")
    call, dtype = (
        update_call(step, found[0][0]),
        found[sizes.index(max(sizes))][0].updates[0].after[WEIGHT].dtype,
    )
    if rates and not any(rates):
        yield Finding(call, "the learning rate is 0 in every recorded step", key="all", steps=3)
    elif roundoff(dtype) < _SHORT and _searches(step):
        yield Refuted("all")
    elif not moving and rates and all(rates) and _stands_still(step) and roundoff(dtype) < _SHORT:
        reason = "the optimizer steps with gradients and a learning rate, and no weight changes"
        yield Finding(call, reason, key="none", steps=2)
    elif moving >= _LEAST_MOVING or _are_kept(step, found[0][0]):
        yield Refuted("all")
        if still and moving >= _LEAST_MOVING:
            reason = f"{named(still)} never moves: its updates round away in {dtype}"
            yield Finding(call, reason, may_be_meant=True, key=still[0].key, steps=2)
    else:
        is_warming_up = any(
            sum(_rates(new)) > sum(_rates(old))
            for old, new in [(before, step)]
            if old and old.trains
        )
        few = percent(moving)
        reason = f"the update changes {few} of the weights' elements: it rounds away in {dtype}"
        if before and before.trains:
            yield Finding(call, reason, may_be_meant=is_warming_up, key="all")


def _searches(step: TrainingStep) -> bool:
    """An optimizer that runs the model itself may try a step, take it back, or have converged."""
    return any(x < y for x in step.graph.by_kind[kinds.OPTIMIZER] for y in step.backward_calls)


def _stands_still(step: TrainingStep) -> bool:
    graph = step.graph
    ends = (graph.calls[graph.last_listings[each.key]].inputs[0] for each in step.trained)
    return all(
        graph.hashes[x.value] == graph.hashes[end]
        for x, end in zip(step.trained, ends, strict=True)
    )


def _moving_share(step: TrainingStep, weight: Weight) -> float | None:
    """Among the sampled elements that have a gradient."""
    update = weight.updates[0]
    samples = update.before.get(WEIGHT), update.after.get(WEIGHT), update.before.get(GRADIENT)
    rows = [elements(each) for each in samples if each and each.elements]
    if len(rows) < 3 or len(set(map(len, rows))) > 1 or not rows[2].any():
        return None
    if update.before[WEIGHT].dtype == "float64":  # samples have fewer bits
        return None
    return float((rows[0] != rows[1])[rows[2] != 0].mean())


def _are_kept(step: TrainingStep, weight: Weight) -> bool:
    """A compensated sum, a master weight in the state or stochastic rounding lets them count."""
    graph, update = step.graph, weight.updates[0]
    new = update.after[WEIGHT]
    for name, state in update.after.items():
        if name != WEIGHT and state.size == new.size and len(state.elements) == len(new.elements):
            is_master = np.allclose(elements(state), elements(new), 2 * roundoff(new.dtype), 0)
            if is_master or is_discrete(state.dtype):
                return True
    span = range(update.start, min(update.end, len(graph.calls)))
    if any(graph.ops[index].signature.traits & RANDOM for index in span):
        return True
    is_written = new.value != NONE and graph.producers[new.value] in span
    return is_written and any(index in span for index in readers_of(graph, new.value))


@rule(Harm.LEARNS_WRONGLY, "Compute positions and their angles in fp32, and cast the sines.")
def positions_rounded(step: TrainingStep) -> Results:
    """Positions, or the angles made from them, have too few bits to tell neighbours apart."""
    graph = step.graph
    for index in graph.calls_where(lambda op: Role.PERIODIC in op.roles and op.signature.inputs):
        if graph.coarsest_roundoff < _SHORT or not step.feeds_loss[graph.calls[index].outputs[0]]:
            continue
        waiting, rounded, has_positions = list(graph.calls[index].inputs[-1:]), [], False
        for value in waiting:
            found, element = step.contents(value), graph.elements[value]
            if found and step.from_trained[value]:
                break
            has_positions |= _are_positions(step, value)
            if found and element.roundoff >= _SHORT and graph.producers[value] != NONE:
                rounded += [(value, found.maximum)] * (
                    found.maximum * element.roundoff >= _LOST_ANGLE
                )
            if len(waiting) < _LOOK_BACK:
                waiting += [each for each in graph.parents(value) if each not in waiting]
        for value, largest in sorted(rounded)[:1] if has_positions else ():
            element = graph.elements[value]
            spacing = 2 * element.roundoff * 2 ** math.floor(math.log2(largest))
            reason = (
                f"holds positions or angles up to {largest:,.0f} in {element.dtype}, whose numbers "
                f"lie {spacing:g} apart there, before {graph.ops[index].name} is taken of them"
            )
            yield Finding(graph.producers[value], reason)


def _are_positions(step: TrainingStep, value: int) -> bool:
    """Consecutive numbers, as opposed to a diffusion model's random times."""
    found, element = step.contents(value), step.graph.elements[value]
    if not found or not element.size or (count := found.maximum - found.minimum + 1) < 4:
        return False
    if step.maker_name(value) in ("arange", "cumsum"):
        return bool(found.maximum * 2 * _SHORT >= _LOST_ANGLE / 16)
    variance = found.norm**2 / element.size - found.mean**2
    return not element.is_float and math.isclose(variance, (count**2 - 1) / 12, rel_tol=1e-3)


@rule(Harm.LEARNS_WORSE, "Accumulate in fp32, and cast the total.")
def sum_in_few_bits(step: TrainingStep) -> Results:
    """A long sum in 16 bits has grown so large that it rounds its further terms away."""
    graph = step.graph
    if graph.coarsest_roundoff < _SHORT:
        return
    consumed = graph.ancestor_marks(step.marks(each.gradient for each in step.trained))
    chains: dict[int, tuple[int, float]] = {}  # by the total so far: its terms, and those lost
    for index in graph.calls_where(lambda op: op.name in ("add", "index_add", "scatter_add")):
        call = graph.calls[index]
        floats = [each for each in call.inputs if graph.elements[each].is_float]
        if len(floats) != 2 or len(call.outputs) != 1 or call.phase == phases.OPTIMIZER:
            continue
        element, found = (
            graph.elements[call.outputs[0]],
            [step.contents(x) for x in (*floats, *call.outputs)],
        )
        old, term, new = found
        matters = consumed[call.outputs[0]] or step.feeds_loss[call.outputs[0]]
        if element.roundoff < _SHORT or not (old and term and new and matters):
            continue
        if graph.ops[index].name == "add":
            sides = [x for x in (0, 1) if floats[x] in chains] or [0]
            count, lost = chains.get(floats[sides[0]], (0, 0.0))
            maker = graph.producers[floats[sides[0]]]
            if (
                maker == NONE
                or graph.calls[maker].place != call.place
                or graph.calls[maker].module != call.module
            ):
                count, lost = 0, 0.0
            term = old if sides[0] else term
            lost += term.norm * (term.norm < 2 * element.roundoff * new.norm)
            chains[call.outputs[0]] = count + 1, lost
            count, share = count + 1, lost / new.norm if new.norm else 0.0
        else:
            count = graph.elements[floats[1]].size // max(element.size, 1)
            due = old.mean * element.size + term.mean * graph.elements[floats[1]].size
            is_plain = graph.ops[index].signature.arguments.get("alpha", 1) == 1
            share = (
                abs(1 - new.mean * element.size / due)
                if due > 0 <= term.minimum and is_plain
                else 0.0
            )
        if count >= _LONG_SUM and share > _LOST_SHARE:
            reason = f"adds up {count:,} or more terms in {element.dtype}, and rounds many away"
            yield Finding(index, reason, key=call.place)
