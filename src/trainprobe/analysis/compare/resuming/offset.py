"""Finds the step of one run at which the other has resumed."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.analysis.compare.align.excerpts import Excerpt
from trainprobe.analysis.compare.batching.recognition import inputs_of
from trainprobe.analysis.compare.measure.own_updates import counters
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.numerics.distance import distance_between
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.numerics.samples import elements
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import WEIGHT
from trainprobe.schema.run import Process, Run, Step, bare_path

_MUCH_NEARER = 0.4  # than the steps beside it
_PATIENCE = 3  # steps that lead away from the checkpoint, before the search ends


class Resumption(NamedTuple):
    runs: tuple[Run, Run]  # from there on, under the suspect's numbers
    side: int  # the run that has resumed
    numbers: tuple[int, int]  # of that step in each run
    how: str  # this is known


class Start(NamedTuple):
    """What a step begins with."""

    weights: dict[str, Fingerprint]
    roundoff: float  # of their coarsest dtype
    updates: float | None  # as the optimizer has counted them
    batch: bytes  # a digest of the first

    def distance(self, other: "Start") -> float:
        shared = self.weights.keys() & other.weights.keys()
        pairs = [(self.weights[name], other.weights[name]) for name in shared]
        return statistics.fmean([min(distance_between(a, b), 1.0) for a, b in pairs] or [1.0])


def have_other_steps(reference: Run, suspect: Run) -> bool:
    processes = _first_rank(reference, suspect)
    if processes is None:
        return False
    is_declared = len({each.header.options.get("first_step") for each in processes}) > 1
    return is_declared or processes[0].step_numbers != processes[1].step_numbers


def find_resumption(reference: Run, suspect: Run) -> Resumption | None:
    processes = _first_rank(reference, suspect)
    if processes is None or not all(each.step_numbers for each in processes):
        return None
    declared = [each.header.options.get("first_step", 0) for each in processes]
    side = int(declared[1] > declared[0])
    first = processes[side].step_numbers[0]
    if declared[0] != declared[1] and first in processes[1 - side].step_numbers:
        return _from_there(reference, suspect, side, (first, first), "its first step's number")
    sides = (1, 0) if declared[0] == declared[1] else (side,)
    for side in sides:
        first = processes[side].step_numbers[0]
        if found := _search(processes[side], processes[1 - side]):
            numbers = (found[0], first) if side else (first, found[0])
            return _from_there(reference, suspect, side, numbers, found[1])
    return None


def _first_rank(reference: Run, suspect: Run) -> tuple[Process, Process] | None:
    shared = reference.processes.keys() & suspect.processes.keys()
    if not shared or reference.is_dump or suspect.is_dump:
        return None
    return reference.processes[min(shared)].unread(), suspect.processes[min(shared)].unread()


def _search(resumed: Process, whole: Process) -> tuple[int, str] | None:
    """The step of `whole` at which `resumed` begins, if it has another number."""
    first, numbers = resumed.step_numbers[0], whole.step_numbers
    own, later = _start(resumed.step(first)), [each for each in numbers if each >= first]
    if not own.weights or not later or later == [first]:
        return None
    beside = _start(whole.step(later[0]))
    if later[0] == first and own.updates == beside.updates and not own.distance(beside):
        return _past_skipped_steps(own, beside, whole, later[1:])
    if own.updates and beside.updates is not None:
        guess = later[0] + round(own.updates - beside.updates)
        if guess != first and guess in later:
            there = _start(whole.step(guess))
            noise = max(own.roundoff, there.roundoff) * (own.roundoff != there.roundoff)
            is_nearer = later[0] != first or own.distance(there) <= own.distance(beside) + noise
            if there.updates == own.updates and is_nearer:
                further = _past_skipped_steps(own, there, whole, later[later.index(guess) + 1 :])
                return further or (guess, "the optimizer's count of its steps")
    distances = list(_distances(own, whole, later, beside))
    least = min(distances)
    index = distances.index(least)
    others = [*distances[max(index - 1, 0) : index], *distances[index + 1 : index + 2]]
    is_clear = not least or (others and least < _MUCH_NEARER * min(others))
    is_clear = is_clear and (not least or index > 0 or later[0] > first)
    if not is_clear or later[index] == first:
        return None
    further = _past_skipped_steps(own, _start(whole.step(later[index])), whole, later[index + 1 :])
    return further or (later[index], "its weights")


def _past_skipped_steps(
    own: Start, first: Start, whole: Process, following: list[int]
) -> tuple[int, str] | None:
    """While a scaler skips updates, steps begin with the same weights. The batch tells which."""
    for number in following if own.batch != first.batch else ():
        if (there := _start(whole.step(number))).distance(first):
            break
        if there.batch == own.batch:
            return number, "its weights and its batch"
    return None


def _distances(own: Start, whole: Process, numbers: list[int], first: Start) -> Iterator[float]:
    least, worse = own.distance(first), 0
    yield least
    for number in numbers[1:]:
        if not least or worse >= _PATIENCE:
            return
        yield (distance := own.distance(_start(whole.step(number))))
        least, worse = min(least, distance), (worse + 1) * (distance > least)


def _start(step: Step) -> Start:
    graph, weights, coarsest = Graph(step, Catalogue()), {}, 0.0
    for call in graph.weights:
        value, module = graph.calls[call].inputs[0], graph.calls[call].module
        if graph.hashes[value] and module >= 0:
            name = f"{step.tables.modules[module].model} {bare_path(graph.qualified_name(call))}"
            weights[name] = graph.fingerprint(value)
            coarsest = max(coarsest, roundoff(graph.elements[value].dtype))
    counts = [
        max((float(elements(x)[0]) for x in counters(each.before).values()), default=0.0)
        for each in step.updates[:16]
        if WEIGHT in each.before and WEIGHT in each.after and counters(each.after)
    ]
    return Start(
        weights,
        coarsest,
        max(counts, default=None),
        b"".join(each.digest for each in inputs_of(graph)[:1]),
    )


def _from_there(
    reference: Run, suspect: Run, side: int, numbers: tuple[int, int], how: str
) -> Resumption:
    runs = []
    for run, first in zip((reference, suspect), numbers, strict=True):
        processes: dict[int, Process] = {}
        for rank, process in run.processes.items():
            later = [each for each in process.unread().step_numbers if each >= first]
            steps = {each - first + numbers[1]: each for each in later}
            processes[rank] = Excerpt(process, rank, steps)
        runs.append(Run(run.path, processes, run.problems))
    return Resumption((runs[0], runs[1]), side, numbers, how)
