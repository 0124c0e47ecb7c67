"""Finds weights and reduced gradients that should be equal across ranks, and are not."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.analysis.graph.culprits import culprit_at
from trainprobe.analysis.ranks.sets import lowest, mask_of, named, odd_and_usual
from trainprobe.numerics.cuts import DECLARED, FLAT
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.fingerprint import Fingerprint, decode
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import Run, Step

START, GRADIENT, END = range(3)
_UNKNOWN = bytes(range(8))


class Weight(NamedTuple):
    model: int
    name: str
    shape: tuple[int, ...]
    start: tuple[int, ...] = ()  # of the piece that a sharded optimizer has


class Holdings(NamedTuple):
    """One rank's weights in one step."""

    step: int
    weights: tuple[Weight, ...]
    hashes: tuple[bytes, ...]  # at each moment, 8 bytes a weight
    declared: set[tuple[int, int]]  # a weight's number, and ranks that must share it
    plain_gradients: set[int]  # those that are constant, and so equal by chance
    inputs: bytes  # hashes of the models' inputs
    is_split: bool  # it exchanges activations, as pipeline stages and experts do


def _listed(step: Step) -> dict[Weight, list[int]]:
    """Each weight's call at each moment."""
    found: dict[Weight, list[int]] = {}
    starts = {share.call: share.start for share in step.shares if share.cut.endswith(FLAT)}
    tied = step.end.tied if step.end else ()
    for index, call in enumerate(step.calls):
        signature = step.signature(index)
        if signature.kind in (Kind.PARAMETER, Kind.GRADIENT) and call.module != NONE:
            module = step.tables.modules[call.module]
            name = f"{module.path}.{signature.name}".removeprefix(".")
            moment = END if call.phase == Phase.OPTIMIZER else int(signature.kind == Kind.GRADIENT)
            named = (0, "the tied embedding") if call.module in tied else (module.model, name)
            weight = Weight(*named, step.spec(call.inputs[0]).shape, starts.get(index, ()))
            found.setdefault(weight, [NONE] * 3)[moment] = index
    return found


def holdings_of(step: Step) -> Holdings:
    masks = {
        group: mask_of(step.tables.groups[group].ranks) for group in {g for _, g in step.replicas}
    }
    groups = defaultdict(list)
    for call, group in step.replicas:
        groups[call].append(masks[group])
    shards = {share.call for share in step.shares if share.cut == DECLARED}
    partial = {share.call for share in step.shares if share.partial}
    listed = {
        w: c for w, c in _listed(step).items() if c[START] in groups or c[START] not in shards
    }
    has_update = any(step.signature(i).kind == Kind.OPTIMIZER for i in range(len(step.calls)))

    def raw(call: int) -> bytes:
        return (
            b""
            if call == NONE or call in partial
            else step.values[step.calls[call].inputs[0]].fingerprint
        )

    # Until an optimizer takes them, gradients may still be accumulating on their own ranks.
    hashes = tuple(
        b"".join(
            (raw(calls[moment])[:8] if moment != GRADIENT or has_update else b"") or _UNKNOWN
            for calls in listed.values()
        )
        for moment in (START, GRADIENT, END)
    )
    gradients = ((n, raw(calls[GRADIENT])) for n, calls in enumerate(listed.values()))
    inputs = (v for call in step.calls if call.phase == Phase.INPUT for v in call.inputs)
    return Holdings(
        step.number,
        tuple(listed),
        hashes,
        {(n, mask) for n, calls in enumerate(listed.values()) for c in calls for mask in groups[c]},
        {n for n, found in gradients if not found or _is_constant(decode(found))},
        b"".join(step.values[value].fingerprint[:8] for value in inputs),
        any(each.pattern in ("send", "recv", "all_to_all") for each in step.transfers),
    )


def _is_constant(found: Fingerprint) -> bool:
    return not found.minimum < found.maximum


class Replicas:
    """Ranks that hold the same bits share one entry, so a healthy job takes no more than one."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[tuple[tuple[Weight, ...], tuple[bytes, ...]], int]] = (
            defaultdict(lambda: defaultdict(int))
        )
        self._lists: dict[tuple[Weight, ...], tuple[Weight, ...]] = {}
        self._groups: dict[Weight, set[int]] = defaultdict(set)
        self._equal_gradients: dict[tuple[Weight, int, bytes], int] = defaultdict(int)
        self._equal_starts: dict[tuple[tuple[Weight, ...], bytes], tuple[int, set[bytes]]] = {}
        self.checked = 0
        self.notes: list[str] = []

    def add(self, rank: int, steps: list[Holdings]) -> None:
        for held in steps:
            weights = self._lists.setdefault(held.weights, held.weights)
            self._steps[held.step][weights, held.hashes] |= 1 << rank
            for number, mask in held.declared:
                self._groups[weights[number]].add(mask)
        first = next((held for held in steps if held.weights), None)
        if first is not None and not first.declared:
            self._gather_evidence(rank, first, steps)

    def _gather_evidence(self, rank: int, first: Holdings, steps: list[Holdings]) -> None:
        """Where no wrapper says which weights are replicas, their values do."""
        for held in [held for held in steps if held.hashes[GRADIENT].replace(_UNKNOWN, b"")][:1]:
            for number, weight in enumerate(held.weights):
                if number not in held.plain_gradients:
                    digest = held.hashes[GRADIENT][8 * number : 8 * number + 8]
                    self._equal_gradients[weight, held.step, digest] |= 1 << rank
        if not any(held.is_split for held in steps):
            mask, inputs = self._equal_starts.get((first.weights, first.hashes[START]), (0, set()))
            inputs = inputs if len(inputs) > 1 else inputs | {first.inputs}
            self._equal_starts[first.weights, first.hashes[START]] = mask | 1 << rank, inputs

    def culprits(self, run: Run) -> list[Culprit]:
        for (weight, _, _), mask in self._equal_gradients.items():
            if mask.bit_count() > 1:
                self._groups[weight].add(mask)
        for (weights, _), (mask, inputs) in self._equal_starts.items():
            for weight in weights if len(inputs) > 1 else ():  # one model, several batches
                self._groups[weight].add(mask)
        rounded: set[Weight] = set()
        for number in sorted(self._steps):
            splits = [split for split in self._splits(number) if split[1] not in rounded]
            gauge = _Gauge(run, number)
            for moment, weight, odd, usual in splits:
                if weight in rounded:
                    continue
                call, error, allowed = gauge.measure(weight, moment, odd, usual)
                is_exact = moment != GRADIENT and (
                    number == 0 or number != min(self._steps) or moment == END
                )
                if error > allowed or is_exact:
                    others = len({each[1] for each in splits if each[0] == moment}) - 1
                    return [
                        _culprit(run, (number, call), weight, moment, (odd, usual), error, others)
                    ]
                rounded.add(weight)
                self.notes = [
                    "some replicas' gradients differ by rounding, so they may drift apart"
                ]
        return []

    def _splits(self, step: int) -> Iterator[tuple[int, Weight, int, int]]:
        """In the order in which they can arise: gradients from the last weight to the first."""
        camps: list[dict[Weight, dict[bytes, int]]] = [
            defaultdict(lambda: defaultdict(int)) for _ in range(3)
        ]
        for (weights, hashes), mask in self._steps[step].items():
            for moment, joined in enumerate(hashes):
                for number, weight in enumerate(weights):
                    digest = joined[8 * number : 8 * number + 8]
                    if digest != _UNKNOWN and weight in self._groups:
                        camps[moment][weight][digest] |= mask
        for moment, weights_then in enumerate(camps):
            for weight in reversed(weights_then) if moment == GRADIENT else weights_then:
                for group in sorted(self._groups[weight]):
                    split = [mask & group for mask in weights_then[weight].values() if mask & group]
                    self.checked += sum(split).bit_count() > 1
                    ends = [mask for mask in camps[END].get(weight, {}).values() if mask & group]
                    # With a sharded optimizer only the owner's gradient counts.
                    if len(split) > 1 and not (moment == GRADIENT and len(ends) == 1):
                        yield moment, weight, *odd_and_usual(split)


class _Gauge:
    """Reads each rank's step once, however many of its weights are measured."""

    def __init__(self, run: Run, number: int) -> None:
        self._run, self._number = run, number
        # By rank, then by weight and moment: the call, its fingerprint and its type.
        self._known: dict[int, dict[tuple[Weight, int], tuple[int, bytes, str]]] = {}

    def measure(
        self, weight: Weight, moment: int, odd: int, usual: int
    ) -> tuple[int, float, float]:
        """The odd rank's call, the relative distance, and what rounding explains."""
        _, theirs, _ = self._of(lowest(usual))[weight, moment]
        call, own, dtype = self._of(lowest(odd))[weight, moment]
        distance = relative_distance(decode(theirs), decode(own))
        return call, distance, SAFETY * roundoff(dtype) + FLOOR

    def _of(self, rank: int) -> dict[tuple[Weight, int], tuple[int, bytes, str]]:
        if rank not in self._known:
            step, found = self._run.step(rank, self._number), self._known.setdefault(rank, {})
            for weight, calls in _listed(step).items():
                for moment, call in enumerate(calls):
                    if call != NONE:
                        value = step.calls[call].inputs[0]
                        raw, dtype = step.values[value].fingerprint, step.spec(value).dtype
                        found[weight, moment] = call, raw, dtype
        return self._known[rank]


def _culprit(
    run: Run,
    at: tuple[int, int],
    weight: Weight,
    moment: int,
    camps: tuple[int, int],
    error: float,
    others: int,
) -> Culprit:
    what = (
        f"{weight.name} at the start of the step",
        f"the gradient of {weight.name}",
        f"{weight.name} after the update",
    )[moment]
    reason = f"{what} is not the same on {named(camps[0])} as on {named(camps[1])}"
    details = [f"{others:,} other weights differ at the same moment"] * bool(others)
    if camps[0].bit_count() == camps[1].bit_count():
        details.append("no majority says which is right")
    return culprit_at(
        run,
        at[0],
        lowest(camps[0]),
        at[1],
        Cause.REPLICA,
        reason,
        error_out=error,
        details=tuple(details),
    )
