"""The one rule by which a step of two runs passes: each of its results was compared, and lies
within a limit that a fault would have broken.

It looks at the results alone. Whatever excuses a call, such as a wide bound or a choice that
rounding has changed, keeps that call from being blamed. It never lets a result pass.
"""

import math
import statistics
from collections.abc import Iterator

from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.result_errors import Errors, ResultErrors, Update
from trainprobe.analysis.compare.step_results import Result, ResultKind
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.numerics.distance import FLOOR, WIDEST_LIMIT
from trainprobe.schema.dtypes import TF32_ROUNDOFF
from trainprobe.schema.records import NONE, OTHER_THREAD, Kind, Origin, Phase

# Healthy networks multiply the error that enters them by tens.
_MOST_GROWTH, _STATE_GROWTH = 500, 16
# A kink such as ReLU's turns an error e in forward into sqrt(e) in backward. The factor leaves
# room for one flipped element among some thousands.
_KINK_GROWTH = 32
# Adam turns noise into whole steps of either sign, but an update keeps its size and most signs.
_USUAL_RATIO, _USUAL_COSINE = 1.5, 0.5
_MOST_RATIO, _LEAST_COSINE = 2.5, -0.5  # of any one weight, which may have few elements
_MANY_LEAVES = 256  # a value that the recorder cut short has more


def unchecked_results(inquiry: Inquiry, entering_error: float) -> list[str]:
    """Why the step does not pass, if it does not. `entering_error` is its inputs' and weights'."""
    history, readable, unread = inquiry.history, list[Result](), list[Result]()
    for result in inquiry.results:
        if all(g.hashes[v] for g, v in zip(inquiry.graphs, result.values, strict=True)):
            readable.append(result)
        elif result.kind != ResultKind.INPUT:
            unread.append(result)
    if unread:
        return [f"there are no values for {unread[0].name}{_and_more(len(unread) - 1)}"]
    has_results = any(each.kind != ResultKind.INPUT for each in readable)
    history.has_results |= has_results
    if missed := _results_not_recorded(inquiry, has_results):
        return [missed]
    roundoffs = [graph.coarsest_roundoff for graph in inquiry.graphs]
    roundoff = max(
        FLOOR, TF32_ROUNDOFF * any(inquiry.reduced_precision), history.roundoff, *roundoffs
    )
    history.roundoff = roundoff
    errors = ResultErrors(inquiry, readable, roundoff)
    entered = max(roundoff, entering_error, history.output_error)
    gaps = *_other_inputs(inquiry, errors), *_too_far_apart(inquiry, errors, entered)
    if errors.underflowing:
        inquiry.notes.append(
            "some gradients underflow in fp16, and are compared only by their size"
        )
    return list(gaps[:1])


def _results_not_recorded(inquiry: Inquiry, has_results: bool) -> str:
    for graph in inquiry.graphs:
        texts = [note.text for note in graph.step.notes if note.topic == "unseen"]
        exits = [i for i in graph.by_kind[Kind.EXIT] if graph.step.is_root_call(i)]
        if OTHER_THREAD in texts:
            return f"{OTHER_THREAD}. Call the model on the thread that records"
        for signature in (graph.roles[index].signature for index in exits if texts):
            is_full = len(signature.inputs) + len(signature.arguments) > _MANY_LEAVES
            if is_full and any(text.startswith(f"a value of {signature.name} ") for text in texts):
                return "the model returns too many values to record. Keep them with run.save()"
        is_whole = not (inquiry.has_dump or inquiry.history.overlap.is_partial)
        if exits and is_whole and not has_results and (inquiry.rounded or inquiry.suspicions):
            return "values differ, and no output of the model pairs. Keep some with run.save()"
    return ""


def _other_inputs(inquiry: Inquiry, errors: ResultErrors) -> Iterator[str]:
    suspect = inquiry.graphs[1]
    for error, result in errors.plain(ResultKind.INPUT):
        value = result.values[1]
        is_read = suspect.used[value] or not inquiry.expectations.sees_operators
        if error and is_read and not suspect.elements[value].is_float:
            yield (
                f"{result.name} differs, so the runs no longer do the same work. If rounding "
                "changed a token that was fed back to the model, as in generation, record the "
                "calls before it with tokens=, or feed both runs the same tokens"
            )
        elif is_read and error > _input_limit(inquiry, value):
            yield f"{result.name} is {error:.1e} apart, so the runs no longer do the same work"
    for name in _state_given_to_one(inquiry):
        yield f"only one run hands the model {name!r} from an earlier step"


def _input_limit(inquiry: Inquiry, value: int) -> float:
    """A recurrent state is about as far apart as the outputs of the step that it comes from."""
    history = inquiry.history
    if inquiry.graphs[1].values[value].origin == Origin.CARRIED and history.output_error:
        return min(_STATE_GROWTH * (history.output_error + history.roundoff), WIDEST_LIMIT)
    return WIDEST_LIMIT


def _state_given_to_one(inquiry: Inquiry) -> Iterator[str]:
    """As a recurrent state that the other run drops."""
    paired = [{each.values[side] for each in inquiry.results} for side in (0, 1)]
    sides = inquiry.alignment.reference, inquiry.alignment.suspect
    for side, values, other in zip(sides, paired, inquiry.graphs[::-1], strict=True):
        graph = side.graph
        for index in graph.by_kind[Kind.ENTER]:
            if graph.calls[index].phase != Phase.INPUT or side.partner[index] == NONE:
                continue
            scalars = other.roles[side.partner[index]].signature.arguments
            absent = tuple(name for name, value in scalars.items() if value is None)
            names = graph.roles[index].signature.inputs
            for name, value in zip(names, graph.calls[index].inputs, strict=True):
                is_state = graph.values[value].origin == Origin.CARRIED and graph.used[value]
                if is_state and graph.elements[value].is_float and value not in values:
                    yield from [name] * name.startswith(absent)


def _too_far_apart(inquiry: Inquiry, errors: ResultErrors, entered: float) -> Iterator[str]:
    history = inquiry.history
    # Another top-k or argmax result makes a difference whose size rounding does not decide.
    is_smooth = not (inquiry.choices_differ or history.choices_differed or history.updates_differ)
    limit = min(_MOST_GROWTH * entered, WIDEST_LIMIT) if is_smooth else WIDEST_LIMIT
    outputs = errors.outputs(ResultKind.OUTPUT)
    yield from _beyond(inquiry, outputs, limit)
    entered = max([entered, *(error for error, _ in outputs)])
    limit = max(limit, min(_KINK_GROWTH * math.sqrt(entered), WIDEST_LIMIT))
    gradients = errors.gradients()
    if any(error and errors.has_overflowed(result) for error, result in gradients):
        history.has_discarded_gradients = True
    else:
        history.has_gradients |= bool(gradients)
        yield from _beyond(inquiry, gradients, limit)
    yield from _beyond(inquiry, errors.outputs(ResultKind.SAVED), limit)
    yield from _beyond(inquiry, errors.weights(), limit)
    state = errors.optimizer_state()
    # State has no bound of its own for the table to show.
    for a, b in (result.values for _, result in state):
        inquiry.bounds.setdefault((inquiry.graphs[0].hashes[a], inquiry.graphs[1].hashes[b]), limit)
    yield from _beyond(inquiry, state, limit)
    if not history.updates_differ:
        yield from _other_updates(list(errors.updates()), history.noisy_weights)


def _other_updates(updates: list[Update], noisy: set[str]) -> Iterator[str]:
    if not updates:
        return
    ratio = statistics.median(each.ratio for each in updates)
    cosine = statistics.median(each.cosine for each in updates)
    names = ["most weights"] * (ratio > _USUAL_RATIO or cosine < _USUAL_COSINE)
    for each in updates:
        if each.weight not in noisy and (each.ratio > _MOST_RATIO or each.cosine < _LEAST_COSINE):
            names.append(each.weight)
    for name in names:
        yield (
            f"the update of {name} has another size or direction, and no call can be blamed. "
            "Record both runs in fp32, with depth='operators'"
        )


def _beyond(inquiry: Inquiry, errors: Errors, limit: float) -> Iterator[str]:
    beyond = [(error, result) for error, result in errors if not error <= limit]
    for error, result in beyond[:1]:
        if math.isnan(error):
            yield f"{result.name} is all NaN in both runs. Run `trainprobe nan` on them"
        else:
            yield (
                f"the runs are too far apart to judge: {error:.1e} in {result.name}"
                f"{_and_more(len(beyond) - 1)}, where a pass needs {limit:.1e}. No call can be "
                f"blamed{_largest_jump(inquiry, result)}. Record with check=True, which needs no "
                "reference, or record fewer steps of both runs in fp32"
            )


def _and_more(count: int) -> str:
    return f" and {counted(count, 'more result')}" if count else ""


def _largest_jump(inquiry: Inquiry, result: Result) -> str:
    """Where on the way to a result its error grew most: the place to look at."""
    graph, side = inquiry.graphs[1], inquiry.suspect
    marks = bytearray(len(graph.values))
    marks[result.values[1]] = True
    errors, largest, call = [0.0] * len(marks), 0.0, NONE
    for value, is_ancestor in enumerate(graph.ancestor_marks(marks)):
        if is_ancestor:
            before = max((errors[each] for each in graph.parents(value)), default=0.0)
            known = side.known[value]
            errors[value] = known.actual if known and side.compared[value] else before
            if graph.producers[value] != NONE and errors[value] - before > largest:
                largest, call = errors[value] - before, graph.producers[value]
    if call == NONE:
        return ""
    return f"; the error grows most in {call_name(graph, call)}{source_line(graph, call)}"
