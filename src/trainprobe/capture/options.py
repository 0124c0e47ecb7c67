"""The options of a recording, checked before the training starts."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

from trainprobe.capture.frameworks import Framework
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.parallel import ParallelLayout
from trainprobe.schema.records import Phase
from trainprobe.store.claims import Claim

Numbers = int | str | range | Iterable[int | str] | None
Patterns = str | Iterable[str] | None

DEPTHS = ("structure", "modules", "operators")
SIDES = ("all", "inputs", "outputs")
_OPEN_END = 2**62
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Spans:
    """Inclusive ranges of whole numbers. No range at all means every number."""

    spans: tuple[tuple[int, int], ...] = ()

    def __contains__(self, number: int) -> bool:
        return not self.spans or any(low <= number <= high for low, high in self.spans)

    @property
    def first(self) -> int:
        return min((low for low, _ in self.spans), default=0)

    @property
    def has_end(self) -> bool:
        return self.ends_before(_OPEN_END)

    def ends_before(self, number: int) -> bool:
        return bool(self.spans) and all(high < number for _, high in self.spans)

    def __str__(self) -> str:
        return ",".join(
            str(low) if low == high else f"{low}-{'' if high == _OPEN_END else high}"
            for low, high in self.spans
        )


@dataclass(frozen=True)
class Options:
    depth: str = "operators"
    steps: Spans = Spans()
    first_step: int = 0
    every: int = 1
    on_request: int = 0
    ranks: Spans = Spans()
    tokens: Spans = Spans()
    modules: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    phases: frozenset[Phase] = frozenset(Phase)
    values: str = "all"
    tensors: tuple[str, ...] = ()
    tensor_budget: int = 10**10
    per_token: bool = False
    probe: bool = False
    overwrite: bool = False
    check: bool = False
    against: Path | None = None
    stop: bool = False
    watch: int = 0
    window: int = 2
    dropout: bool = True
    random_on_cpu: bool = False
    save_start: bool = False
    start_from: Path | None = None
    save_lockstep: int = 0
    lockstep: Path | None = None
    widen: tuple[str, ...] = ()
    on_cpu: tuple[str, ...] = ()
    inputs_from: Path | None = None
    inputs_of: tuple[str, ...] = ()
    inside_compiled: bool = False
    layout: ParallelLayout | None = None
    is_brief: bool = False  # over sooner than the native recorder would be built
    claim: Claim | None = None  # without one, the files are made at once

    def selects(self, step: int) -> bool:
        """Without a request."""
        only_on_request = self.on_request and not (self.steps.spans or self.every > 1 or self.watch)
        return step in self.steps and step % self.every == 0 and not only_on_request

    def for_header(self) -> dict[str, Any]:
        """What decides a run's contents, in the form that the header reads back as."""
        from trainprobe.capture.nested import storable_text  # `trainprobe run` must not load NumPy

        numbers = {"steps": self.steps, "ranks": self.ranks, "tokens": self.tokens}
        if (self.every > 1 or self.on_request) and not self.steps.spans:
            numbers["steps"] = Spans(((0, _OPEN_END),))  # tells readers that some are left out
        stored = {
            "depth": self.depth,
            "every": self.every if self.every > 1 else 0,
            **{name: [list(span) for span in given.spans] for name, given in numbers.items()},
            "modules": list(self.modules),
            "operators": list(self.operators),
            "scope": list(self.scope),
            "phases": [p.label for p in sorted(self.phases) if len(self.phases) < len(Phase)],
            "values": "" if self.values == "all" else self.values,
            "tensors": list(self.tensors),
            "first_step": self.first_step,
            "per_token": self.per_token,
            "probe": self.probe,
            "save_lockstep": self.save_lockstep,
            "lockstep": storable_text(str(self.lockstep or "")),
            "check": self.check,
            "watch": self.watch,
            "no_dropout": not self.dropout,
            "random_on_cpu": self.random_on_cpu,
            "save_start": self.save_start,
            "widen": list(self.widen),
            "on_cpu": list(self.on_cpu),
            "inputs_from": storable_text(str(self.inputs_from or "")),
            "inputs_of": list(self.inputs_of),
            "inside_compiled": self.inside_compiled,
            "layout": self.layout and self.layout.for_header(),
        }
        return {name: value for name, value in stored.items() if value}


def refuse_unsupported(options: Options, framework: Framework) -> None:
    unsupported = *framework.unsupported_options, *["check"] * (not framework.replay_path)
    if given := [name for name in unsupported if getattr(options, name)]:
        raise TrainprobeError(
            f"{', '.join(given)} cannot be honoured under {framework.title}. Record without it."
        )


def parse_numbers(name: str, given: Numbers) -> Spans:
    if given is None:
        return Spans()
    if isinstance(given, range) and given.step == 1 and given:
        given = f"{given.start}-{given.stop - 1}"
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    spans = []
    for item in items:
        whole = isinstance(item, SupportsIndex) and not isinstance(item, bool)
        for text in re.split("[,\uff0c]", str(operator.index(item) if whole else item)):  # type: ignore[arg-type]
            match = re.fullmatch(r"\s*(\d{1,18})\s*(?:([-\u2013])\s*(\d{0,18})\s*)?", text)
            high = match and (match[3] or (_OPEN_END if match[2] else match[1]))
            if not match or not high or int(high) < int(match[1]):
                raise TrainprobeError(
                    f"{name}: cannot read {text!r}. "
                    "Give numbers from 0 and rising ranges, such as 3, 4-6, 10- or 0,4-6."
                )
            spans.append((int(match[1]), int(high)))
    if not spans:
        raise TrainprobeError(f"{name}: {given!r} is empty. Leave the option out to record all.")
    return Spans(tuple(spans))


def parse_patterns(name: str, given: Patterns) -> tuple[str, ...]:
    if given is None:
        return ()
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise TrainprobeError(f"{name}: give a pattern such as 'blocks.*.attn', or a list of them.")
    return tuple(part.strip() for item in items for part in item.split(","))


def parse_phases(given: Patterns) -> frozenset[Phase]:
    labels = [phase.label for phase in Phase]
    names = parse_patterns("phases", given) or labels
    return frozenset(Phase[parse_choice("phases", name, labels).upper()] for name in names)


def parse_choice(name: str, given: str, choices: Iterable[str]) -> str:
    if str(given).lower() not in choices:
        raise TrainprobeError(f"{name}: {given!r} is not one of {', '.join(choices)}.")
    return given.lower()


def parse_scope(given: Patterns) -> tuple[str, ...]:
    scope = parse_patterns("scope", given)
    if len(scope) not in (0, 2):
        raise TrainprobeError("scope: give two patterns, the first call to record and the last.")
    return scope


def parse_count(name: str, given: int, least: int) -> int:
    if not isinstance(given, int) or given < least:
        raise TrainprobeError(f"{name}: give a whole number from {least}, not {given!r}.")
    return int(given)


def parse_size(name: str, given: int | float | str) -> int:
    text = str(given).strip().lower()
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?(?:e\+?\d\d?)?)\s*([kmgt]?)(i?)b?", text)
    if not match:
        raise TrainprobeError(f"{name}: cannot read {given!r}. Give bytes, or a size like 500MB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])
