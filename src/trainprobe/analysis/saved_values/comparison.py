"""Compares saved values by step, rank and micro-step, and finds the earliest that differs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.analysis.graph.completeness import counted, gaps_of
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.saved_values.logit_precision import logit_rounding
from trainprobe.analysis.saved_values.pairs import (
    DIVERGED,
    IDENTICAL,
    INCONCLUSIVE,
    ROUNDING,
    TOKENS,
    ValuePair,
    judge_value,
)
from trainprobe.formats.runs import open_run
from trainprobe.formats.saved_values import (
    SavedValues,
    Slot,
    is_single_save,
    read_single_save,
    values_of_run,
)
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.names import natural_order

Observer = Callable[[ValuePair, NDArray[Any], NDArray[Any]], None]


@dataclass
class ValueOptions:
    pairs: Mapping[str, str] = field(default_factory=dict)  # the suspect's keys to the reference's
    mask: str | None = None
    max_gap: float | None = None
    observe: Observer = lambda pair, reference, suspect: None
    progress: Callable[[int, int], None] = lambda done, total: None


class ValuesOutcome(Struct, kw_only=True):
    status: str
    culprit: ValuePair | None
    values: list[ValuePair]
    gaps: list[str]  # what could not be checked
    notes: list[str]


def open_values(location: str) -> SavedValues:
    if is_single_save(location):
        return read_single_save(location)
    run = open_run(location)
    found = values_of_run(run)
    found.problems += gaps_of(run, str(run.path))
    if not found.values and not found.problems:
        raise TrainprobeError(f"{run.path} has no saved values. Keep some with run.save(name, x).")
    return found


def compare_values(
    reference: SavedValues, suspect: SavedValues, options: ValueOptions
) -> ValuesOutcome:
    sides = reference, suspect
    _check_keys(sides, options)
    keys = options.pairs or {slot.key: slot.key for side in sides for slot in side.values}
    wanted = {
        slot: slot._replace(key=keys[slot.key]) for slot in suspect.values if slot.key in keys
    }
    gaps = [
        *dict.fromkeys(reference.problems + suspect.problems),
        *_one_sided(reference, wanted, keys),
    ]
    work = sorted((slot for slot in wanted if wanted[slot] in reference.values), key=_order)
    pairs, precision = [], _LogitPrecision(sides)
    for done, slot in enumerate(work, 1):
        pair = ValuePair(reference_key=wanted[slot].key, **slot._asdict())
        try:
            a, b = reference.values[wanted[slot]](), suspect.values[slot]()
            mask = _mask(sides, slot, options)
        except TrainprobeError as error:
            gaps.append(f"{_place(slot)}: {str(error).partition('. ')[0].rstrip('.')}")
            continue
        slots = wanted[slot], slot
        judge_value(pair, a, b, mask, options.max_gap, partial(precision.of, slots))
        if options.mask and pair.gap and (mask is None or mask.shape != b.shape):
            gaps.append(f"{_place(slot)} has no {options.mask} of its shape")
            continue
        options.observe(pair, a, b)
        pairs.append(pair)
        options.progress(done, len(work))
    if not gaps and not any(pair.elements or pair.result == DIVERGED for pair in pairs):
        gaps.append("no element was compared")
    results = {pair.result for pair in pairs} | {INCONCLUSIVE if gaps else IDENTICAL}
    status = next(each for each in (DIVERGED, INCONCLUSIVE, ROUNDING, IDENTICAL) if each in results)
    # Other tokens explain the other numbers of their step, and never the reverse.
    culprit = min(
        (pair for pair in pairs if pair.result == DIVERGED),
        key=lambda pair: (pair.step, pair.kind != TOKENS),
        default=None,
    )
    notes = list(_settings(reference.configuration, suspect.configuration))
    if broken := next((pair for pair in pairs if pair.nans and pair.result != DIVERGED), None):
        notes.append(f"both sides have NaN in {broken.key}, from step {broken.step}")
    return ValuesOutcome(status=status, culprit=culprit, values=pairs, gaps=gaps, notes=notes)


class _LogitPrecision:
    def __init__(self, sides: tuple[SavedValues, SavedValues]) -> None:
        self._sides, self._graph = sides, lru_cache(maxsize=2)(self._read)

    def of(self, slots: tuple[Slot, Slot]) -> list[float | None]:
        return [
            logit_rounding(self._graph(side, slot.rank, slot.step), numbers[slot])
            if slot in (numbers := self._sides[side].numbers)
            else None
            for side, slot in enumerate(slots)
        ]

    def _read(self, side: int, rank: int, step: int) -> Graph:
        run = self._sides[side].run
        assert run is not None
        return Graph(run.step(rank, step), Catalogue())


def _order(slot: Slot) -> tuple[Any, ...]:
    return (*slot[:4], natural_order(slot.item))


def _place(slot: Slot) -> str:
    name = f"{slot.key}.{slot.item}" if slot.item else slot.key
    return f"{name} (step {slot.step}, rank {slot.rank}, micro-step {slot.micro_step})"


def _check_keys(sides: tuple[SavedValues, SavedValues], options: ValueOptions) -> None:
    known = [{slot.key for slot in side.values} for side in sides]
    named = [(0, key) for key in options.pairs.values()] + [(1, key) for key in options.pairs]
    if options.mask and options.mask not in known[0]:
        named.append((1, options.mask))
    for side, key in named:
        if key not in known[side]:
            raise TrainprobeError(
                f"{sides[side].path} has no value {key!r}. "
                f"Choose from {', '.join(map(repr, sorted(known[side])[:20]))}."
            )


def _one_sided(
    reference: SavedValues, wanted: dict[Slot, Slot], keys: Mapping[str, str]
) -> Iterator[str]:
    asked, names = set(wanted.values()), set(keys.values())
    lonely = {
        "reference": [s for s in reference.values if s.key in names and s not in asked],
        "suspect": [slot for slot, theirs in wanted.items() if theirs not in reference.values],
    }
    for side, slots in lonely.items():
        if slots:
            more = f" and {counted(len(slots) - 1, 'more value')}" * (len(slots) > 1)
            yield f"only the {side} has {_place(min(slots, key=_order))}{more}"


def _mask(
    sides: tuple[SavedValues, SavedValues], slot: Slot, options: ValueOptions
) -> NDArray[np.bool_] | None:
    if options.mask is None or slot.key == options.mask:
        return None
    for side in reversed(sides):
        for item in slot.item, "":
            if load := side.values.get(slot._replace(key=options.mask, item=item)):
                return np.asarray(load() != 0)
    return None


def _settings(reference: dict[str, Any], suspect: dict[str, Any]) -> Iterator[str]:
    names = [
        name
        for name in {**reference, **suspect}
        if repr(reference.get(name)) != repr(suspect.get(name))
    ]
    if names:
        yield f"the saved configurations differ in {', '.join(names[:8])}"
