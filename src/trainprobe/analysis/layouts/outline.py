"""One rank's step, reduced to what every layout has: modules' edges, weights and gradients."""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.gradient_treatment import clip_factor
from trainprobe.analysis.ranks.parts import DIRECT, Part, parts_of
from trainprobe.analysis.ranks.sets import mask_of
from trainprobe.numerics import cuts
from trainprobe.numerics.cuts import Box
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.parallel import ParallelLayout
from trainprobe.schema.records import (
    COLLECTIVE,
    GRAD_ENABLED,
    NONE,
    Kind,
    Module,
    Phase,
    Share,
    StepEnd,
)
from trainprobe.schema.run import WRAPPER_NAMES, Process, Status

# A sum over ranks may be put off through these.
_LINEAR = frozenset(
    "add sub mul div neg sum mean cat stack index index_add index_put index_select gather "
    "scatter_add masked_fill where".split()
)
_SUMMING = ("all_reduce", "reduce", "reduce_scatter")

Name = tuple[int, str]  # a module's model, and its path without wrappers


class Shard(NamedTuple):
    box: Box
    fingerprint: bytes
    partial: str = ""


class Piece(Struct, gc=False):
    """One rank's tensor at one site."""

    rank: int
    call: int
    value: int
    shape: tuple[int, ...]
    dtype: str
    fingerprint: bytes
    shards: list[Shard]
    is_summed: bool  # it goes on into a sum over ranks, or may do so unseen
    code: int  # a digest of the operators in its module's call
    clip: float = math.nan  # of a gradient: the factor that clipping has put on it
    clip_call: int = NONE


class Site(NamedTuple):
    module: Name
    kind: Kind
    phase: Phase
    name: str = ""  # of a weight
    micro_batch: int = 0
    occurrence: int = 0
    is_evaluation: bool = False  # without gradients, beside model calls that have them

    @property
    def in_first_call(self) -> "Site":
        return self._replace(micro_batch=0, is_evaluation=False)


@dataclass
class Outline:
    rank: int
    modules: dict[Name, Module] = field(default_factory=dict)
    sites: dict[Site, dict[str, Piece]] = field(default_factory=dict)  # in order of execution
    last_looks: dict[Site, dict[str, Piece]] = field(default_factory=dict)  # at the new weights
    buffers: dict[tuple[Name, str], bytes] = field(default_factory=dict)  # that the step updates
    roundoff: float = 0.0
    frozen: set[tuple[Name, str]] = field(default_factory=set)
    optimizer: tuple[str, dict[str, Any], int] | None = None  # class, settings and call
    peers: list[int] = field(default_factory=list)
    has_messages: bool = False
    end: StepEnd | None = None
    tied: list[Name] = field(default_factory=list)  # modules whose weight other stages have too


class OutlineJob(NamedTuple):
    process: Process
    step: int
    layout: ParallelLayout | None  # given after the recording
    with_clipping: bool = False


def outline_rank(job: OutlineJob) -> tuple[Outline | None, Status, list[Part]]:
    process = job.process.unread()
    if job.step not in process.step_numbers:
        return None, process.status, []
    graph = Graph(process.step(job.step), Catalogue())
    outline = _Outliner(graph, process.header.world_size, job.layout).outline()
    for site, pieces in outline.sites.items() if job.with_clipping else ():
        for piece in pieces.values() if site.kind == Kind.GRADIENT else ():
            piece.clip, piece.clip_call = clip_factor(graph, piece.value)
    return outline, process.status, parts_of(graph.step)


def module_names(modules: list[Module], first_experts: Mapping[int, int]) -> list[Name]:
    """A wrapper and what it wraps share one name. An expert has its number in the job."""
    children, names = Counter(module.parent for module in modules), list[Name]()
    for module in modules:
        parent = "" if module.parent == NONE else names[module.parent][1]
        is_wrapped = module.name in WRAPPER_NAMES and children[module.parent] == 1
        own = _renumbered(module.name, first_experts.get(module.parent, 0))
        names.append((module.model, parent if is_wrapped else f"{parent}.{own}".removeprefix(".")))
    return names


def _renumbered(name: str, first: int) -> str:
    return re.sub(r"\d{1,9}$", lambda number: str(int(number[0]) + first), name) if first else name


def own_operators(graph: Graph) -> dict[int, list[int]]:
    """For each module call, the operators directly in it that compute or write."""
    inside = defaultdict(list)
    for index in graph.by_kind[Kind.OPERATOR]:
        role = graph.ops[index]
        moves = role.signature.traits & COLLECTIVE or role.signature.name.startswith("fsdp.")
        if (not role.is_copy or role.signature.written) and not moves:
            inside[graph.calls[index].scope].append(index)
    return inside


def operation(graph: Graph, call: int) -> tuple[object, ...]:
    """Integers are left out: sizes and offsets differ between layouts, and between ranks."""
    role = graph.ops[call]
    return role.name, *(x for x in role.signature.arguments.values() if isinstance(x, float))


class _Outliner:
    def __init__(self, graph: Graph, world_size: int, layout: ParallelLayout | None) -> None:
        self._graph, self._step, self._layout = graph, graph.step, layout
        self._first_experts = graph.step.end.first_experts if graph.step.end else {}
        self._names = module_names(graph.step.tables.modules, self._first_experts)
        self._world_size = world_size
        self._shares: dict[tuple[int, int], list[Share]] = defaultdict(list)
        for share in graph.step.shares:
            self._shares[share.call, share.slot].append(share)
        self._summed = self._summed_values()
        self._code = {
            scope: zlib.crc32(repr([operation(graph, call) for call in calls]).encode())
            for scope, calls in own_operators(graph).items()
        }

    def outline(self) -> Outline:
        step, graph = self._step, self._graph
        found = Outline(step.rank, end=step.end)
        found.modules = dict(zip(self._names, step.tables.modules, strict=True))
        found.has_messages = any(transfer.pattern in DIRECT for transfer in step.transfers)
        lines = [step.tables.groups[group].ranks for group in (step.end.peers if step.end else ())]
        if self._layout:
            lines = self._layout.lines(step.rank, self._world_size).peers()
        found.peers = list(map(mask_of, lines))
        for index, site in self._sites():
            signature = graph.ops[index].signature
            pieces = {
                name: self._piece(index, slot, site) for slot, name in enumerate(signature.inputs)
            }
            if site.phase == Phase.OPTIMIZER or site not in found.sites:
                found.sites[site] = pieces
            if site.phase == Phase.PARAMETER and not signature.requires_grad:
                found.frozen.add((site.module, site.name))
        self._add_final_state(found)
        found.tied = [self._names[module] for module in (step.end.tied if step.end else ())]
        if updates := graph.by_kind[Kind.OPTIMIZER]:
            found.optimizer = graph.ops[updates[0]].signature.name, self._settings(), updates[0]
        return found

    def _settings(self) -> dict[str, Any]:
        """ZeRO steps its optimizer once for each group of weights, and shows it only that."""
        graph, step = self._graph, self._step
        first, *later = (graph.ops[i].signature.arguments for i in graph.by_kind[Kind.OPTIMIZER])
        if not (step.end and re.search("ZeRO-[12]", step.end.layout)):
            return first
        return first | {
            name.replace("[0]", f"[{number}]", 1): value
            for number, settings in enumerate(later, 1)
            for name, value in settings.items()
        }

    def _weight_name(self, index: int) -> str:
        first = self._first_experts.get(self._graph.calls[index].module, 0)
        return _renumbered(self._graph.ops[index].name, first)

    def _add_final_state(self, found: Outline) -> None:
        graph, starts = self._graph, dict[tuple[Name, str], bytes]()
        found.roundoff = roundoff(graph.working_dtype)
        for index in sorted([*graph.by_kind[Kind.STATE], *graph.by_kind[Kind.BUFFER]]):
            call, role = graph.calls[index], graph.ops[index]
            if call.module == NONE:
                continue
            key, value = (self._names[call.module], role.name), call.inputs[0]
            site = Site(key[0], Kind.PARAMETER, Phase.OPTIMIZER, self._weight_name(index))
            if role.kind == Kind.STATE and site in found.sites:
                found.last_looks[site] = {"value": self._piece(index, 0, site)}
            elif role.kind == Kind.BUFFER and graph.elements[value].is_float:
                if starts.setdefault(key, graph.hashes[value]) != graph.hashes[value] != b"":
                    found.buffers[key] = graph.values[value].fingerprint

    def _sites(self) -> Iterator[tuple[int, Site]]:
        graph, micro_batch, is_evaluation = self._graph, 0, False
        learning = {
            graph.calls[index].module
            for index in graph.by_kind[Kind.ENTER]
            if graph.calls[index].scope == NONE and graph.ops[index].signature.traits & GRAD_ENABLED
        }
        counts: Counter[object] = Counter()
        entries: dict[int, Site] = {}
        for index, (call, role) in enumerate(zip(graph.calls, graph.ops, strict=True)):
            if call.module == NONE or call.flags or role.kind == Kind.OPERATOR:
                continue
            name = self._names[call.module]
            if role.kind in (Kind.PARAMETER, Kind.GRADIENT):
                yield index, Site(name, role.kind, call.phase, self._weight_name(index))
            elif role.kind == Kind.EXIT and call.scope in entries:
                yield index, entries[call.scope]._replace(kind=Kind.EXIT)
            elif role.kind == Kind.ENTER:
                if call.scope == NONE:
                    learns = role.signature.traits & GRAD_ENABLED
                    is_evaluation = call.module in learning and not learns
                    micro_batch = counts[call.module, is_evaluation]
                    counts[call.module, is_evaluation] += 1
                elif self._names[graph.calls[call.scope].module] == name:
                    continue
                first = Site(name, Kind.ENTER, Phase.FORWARD, "", micro_batch, 0, is_evaluation)
                entries[index] = first._replace(occurrence=counts[first])
                counts[first] += 1
                yield index, entries[index]

    def _piece(self, index: int, slot: int, site: Site) -> Piece:
        step, call = self._step, self._graph.calls[index]
        value = call.inputs[slot]
        spec = step.spec(value)
        shards = [
            Shard(
                Box(s.cut.removesuffix(cuts.FLAT), s.whole, s.start, step.spec(s.part).shape),
                step.values[s.part].fingerprint,
                s.partial,
            )
            for s in self._shares.get((index, slot), ())
            if len(s.whole) == len(s.start) == len(step.spec(s.part).shape)
        ]
        is_declared = any(shard.box.cut.startswith(cuts.DECLARED) for shard in shards)
        if step.saved(value) and not is_declared and (self._layout or not shards):
            shards = list(self._shards_of_saved(value, site))
        is_summed = self._summed is None or bool(self._summed[value])
        fingerprint, code = step.values[value].fingerprint, self._code.get(call.scope, 0)
        is_summed = is_summed and site.phase == Phase.FORWARD
        return Piece(
            step.rank, index, value, spec.shape, spec.dtype, fingerprint, shards, is_summed, code
        )

    def _shards_of_saved(self, value: int, site: Site) -> Iterator[Shard]:
        rank, element = self._step.rank, self._graph.elements[value]
        seats = cuts.guessed_seats(rank, self._world_size)[-1 if self._world_size == 1 else 0 :]
        if self._layout:
            seats = [cuts.seat_in(self._layout.lines(rank, self._world_size), rank, self._layout)]
        name, array = f"{site.module[1]}.{site.name}".removeprefix("."), None
        for seat in seats:
            boxes = cuts.weight_boxes(cuts.entire("", element.shape), seat, name)
            if site.phase == Phase.FORWARD:
                boxes = cuts.activation_boxes(
                    element.shape, element.is_float, seat, site.micro_batch
                )
            for box in boxes:
                if box.is_in_place:
                    yield Shard(box, self._step.values[value].fingerprint)
                elif (array := self._step.tensor(value) if array is None else array) is not None:
                    yield Shard(box, fingerprint_array(array[box.within], box.offset, box.whole))

    def _summed_values(self) -> bytearray | None:
        graph = self._graph
        if not graph.by_kind[Kind.OPERATOR]:
            return None
        marks = bytearray(len(graph.values))
        for transfer in graph.step.transfers:
            if transfer.pattern in _SUMMING and graph.calls[transfer.call].phase <= Phase.FORWARD:
                for value in transfer.sent:
                    marks[value] = True
        for value in range(len(marks) - 1, -1, -1):
            role = graph.ops[graph.producers[value]]
            if marks[value] and (
                graph.producers[value] == NONE or role.is_copy or role.name in _LINEAR
            ):
                for parent in graph.parents(value):
                    marks[parent] = True
        return marks
