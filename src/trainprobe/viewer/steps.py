"""The part that comparisons and single runs share: steps, opened one at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from trainprobe.analysis.compare.explain.marks import counterparts
from trainprobe.analysis.compare.measure.saved_tensors import SavedTensors
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.garbage import collection_paused
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import WRAPPER_NAMES
from trainprobe.viewer.calls import CHUNK, call_columns, tensors_in_chunk
from trainprobe.viewer.findings import culprits_of, verdict_data
from trainprobe.viewer.marks import NONFINITE_CODES, STATES, Marks
from trainprobe.viewer.pictures import picture
from trainprobe.viewer.subject import Data

# A file takes no further step once it has this many calls, and pictures of this many elements.
FILE_CALLS, _FILE_ELEMENTS = 100_000, 200_000_000
_PICTURES_OF_A_CALL = 4
_NO_TOKENS = "This step has no rows of tokens to compare. Record with --per-token."


@dataclass
class OpenStep:
    """The suspect comes first, and the reference, if any, second."""

    graphs: Sequence[Graph]
    marks: Sequence[Marks]
    module_pairs: dict[int, int] = field(default_factory=dict)
    token_map: Callable[[], Data] | None = None
    is_rebatched: bool = False

    @cached_property
    def saved_tensors(self) -> SavedTensors:
        return SavedTensors((self.graphs[1], self.graphs[0]))

    def saved_results(self, call: int) -> dict[str, list[tuple[Graph, int]]]:
        ours = self.graphs[0].results(call)
        found = {name: [(self.graphs[0], value)] for name, value in ours.items()}
        if len(self.graphs) > 1:
            theirs = counterparts(ours, self.graphs[1], self.marks[0].partner[call])
            for name, value in theirs.items():
                found.get(name, []).append((self.graphs[1], value))
        saved = [item for item in found.items() if self.graphs[0].step.saved(item[1][0][1])]
        return dict(saved[:_PICTURES_OF_A_CALL])


class Steps:
    """A subject. `steps` has the step numbers of each rank."""

    def __init__(
        self,
        verdict: Verdict,
        paths: list[str],
        steps: dict[int, list[int]],
        open_step: Callable[[int, int], OpenStep],
        also_wanted: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`also_wanted` are ranks and steps that a file holds right after the culprits'."""
        self._steps, self.open = steps, lru_cache(maxsize=2)(open_step)
        self._places = [(rank, step) for rank, own in steps.items() for step in own]
        wanted = [*((x.rank, x.step) for x in culprits_of(verdict)), *also_wanted]
        wanted = list(dict.fromkeys(wanted)) or self._places[:1]
        order = {at: place for place, at in enumerate(wanted)}
        # Those that are wanted, the first one's step on the other ranks, then the rest.
        self._places.sort(key=lambda at: (order.get(at, len(order)), at[1] != wanted[0][1]))
        self.index: Data = {
            "view": "steps",
            "paths": paths,
            **verdict_data(verdict),
            "ranks": list(steps),
            "steps": sorted({step for own in steps.values() for step in own}),
            "start": self._places[0] if self._places else None,
            "states": list(STATES.items()),
            "nonfiniteStates": NONFINITE_CODES,
            "chunk": CHUNK,
            "wrapperNames": sorted(WRAPPER_NAMES),
            "trails": [],
        }

    def start_at(self, rank: int, step: int, call: int | None) -> None:
        """The page opens there and not on the culprit, and a file holds that step first."""
        self._places.sort(key=lambda at: at != (rank, step))
        self.index |= {"start": (rank, step), "startCall": call}

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data:
        if len(numbers) != {"step": 2, "tokens": 2, "tensors": 4, "pictures": 3}[kind]:
            raise LookupError(kind)
        rank, number, *within = numbers
        if number not in self._steps.get(rank, ()):
            return {"problem": f"Step {number} of rank {rank} is not in every run."}
        with collection_paused():
            step = self.open(rank, number)
            if kind == "tensors":
                return tensors_in_chunk(step.graphs[within[0]], within[1])
            if kind == "tokens":
                return step.token_map() if step.token_map else {"problem": _NO_TOKENS}
            return _pictures(step, within[0]) if kind == "pictures" else _columns(step)

    def keys(self) -> Iterator[str]:
        calls = elements = 0
        for rank, number in self._places:
            if calls >= FILE_CALLS:
                return
            yield f"step/{rank}/{number}"
            try:
                step = self.open(rank, number)
            except TrainprobeError:  # the page has been told why
                continue
            calls += len(step.graphs[0].calls)
            yield from [f"tokens/{rank}/{number}"] * bool(step.token_map)
            for side, graph in enumerate(step.graphs):
                chunks = range(-(-len(graph.calls) // CHUNK))
                yield from (f"tensors/{rank}/{number}/{side}/{chunk}" for chunk in chunks)
            for call in sorted(_with_tensors(step), key=lambda c: -step.marks[0].state[c]):
                if elements < _FILE_ELEMENTS:
                    saved = (pair[0] for pair in step.saved_results(call).values())
                    elements += sum(max(g.elements[v].size, 200_000) for g, v in saved)
                    yield f"pictures/{rank}/{number}/{call}"


def _with_tensors(step: OpenStep) -> list[int]:
    calls = range(len(step.graphs[0].calls) * bool(step.graphs[0].step.tensors))
    return [call for call in calls if step.saved_results(call)]


def _columns(step: OpenStep) -> Data:
    sides = zip(step.graphs, step.marks, strict=True)
    return {
        "sides": [call_columns(graph) | marks.columns() for graph, marks in sides],
        "modulePairs": list(step.module_pairs.items()),
        "withTensors": _with_tensors(step),
        "hasTokens": bool(step.token_map),
        "isRebatched": step.is_rebatched,
    }


def _pictures(step: OpenStep, call: int) -> Data:
    pictures = []
    for name, tensors in step.saved_results(call).items():
        if drawn := picture(tensors):
            measured = []
            if len(tensors) > 1:
                measured = step.saved_tensors.describe(tensors[1][1], tensors[0][1])
            pictures.append(drawn | {"name": name, "lines": measured})
    return {"pictures": pictures}
