"""Walks a run's calls: which have stored evidence, and which are to be replayed."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from trainprobe.capture import frameworks
from trainprobe.capture.selection import PatternSet, enclosing_paths, operator_names
from trainprobe.numerics.fingerprint import decode
from trainprobe.replay import recorded, standards
from trainprobe.replay.jobs import Job
from trainprobe.replay.unseen_kernels import results_of_unseen_kernels
from trainprobe.schema.records import FAILED, NONE, Check
from trainprobe.schema.run import Run, Step


@dataclass
class Entry:
    """One call, and how many equal ones it stands for."""

    job: Job
    operator: str
    module: str
    phase: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    stock: bool
    stored: Check | None
    count: int = 1


class Survey:
    def __init__(self, run: Run, include: tuple[str, ...], exclude: tuple[str, ...]) -> None:
        self._run = run
        self.patterns = PatternSet("--include", include), PatternSet("--exclude", exclude)
        self._wanted: dict[tuple[str, str, str], bool] = {}
        self.steps: set[int] = set()
        self.unseen_kernels: Counter[str] = Counter()  # their results, by where they are first read

    def calls(self) -> Iterator[tuple[Entry, Step]]:
        for process in self._run.processes.values():
            for step in map(process.step, process.step_numbers):
                self.steps.add(step.number)
                # Where a framework hides some of its own kernels, the verdict says so.
                shows_all = not frameworks.named(process.header.framework).hidden_kernels
                for index, place in results_of_unseen_kernels(step) if shows_all else ():
                    if self._is_wanted("", "", step, index):
                        self.unseen_kernels[place] += 1
                for index, call in enumerate(step.calls):
                    signature = step.signature(index)
                    if standards.computes(signature) and not call.flags & FAILED:
                        if self._is_wanted(signature.name, signature.overload, step, index):
                            yield _entry(step, index), step

    def _is_wanted(self, name: str, overload: str, step: Step, index: int) -> bool:
        key = name, overload, step.module_path(index)
        if key not in self._wanted:
            names = [*operator_names(name, overload), *enclosing_paths(key[2])]
            included, excluded = (patterns.matches(names) for patterns in self.patterns)
            self._wanted[key] = (included or not self.patterns[0]) and not excluded
        return self._wanted[key]


def _entry(step: Step, index: int) -> Entry:
    call, signature = step.calls[index], step.signature(index)
    spec = step.spec(first) if (first := (*call.outputs, *call.inputs, NONE)[0]) != NONE else None
    stored = step.checks.get(index)
    if stored is None and (reason := standards.exemption(signature)):
        stored = Check(index, "exempt", reason=reason)
    return Entry(
        Job(step.number, index, step.rank),
        signature.name,
        step.module_path(index),
        call.phase.label,
        spec.dtype if spec else "",
        spec.shape if spec else (),
        recorded.device_of(step, index),
        standards.is_stock(signature),
        stored,
    )


def likeness(step: Step, index: int) -> Hashable:
    """Equal for calls whose replay would show the same. Saved inputs must be the same ones;
    generated ones must only be of the same order of magnitude."""
    call, signature = step.calls[index], step.signature(index)
    saved = recorded.has_saved_inputs(step, index)
    values = []
    for value in (*call.inputs, *(call.outputs if saved else ())):
        spec, raw = step.spec(value), step.values[value].fingerprint
        contents = raw[:8] if saved or not raw else _magnitude(raw)
        values.append(
            (spec.dtype, spec.shape, spec.strides, spec.device.partition(":")[0], contents)
        )
    # Step sizes change with every step, and make no other kernel.
    arguments = signature.arguments if saved else _rounded(list(signature.arguments.values()))
    return signature.name, signature.overload, repr(arguments), saved, *values


def _magnitude(raw: bytes) -> Hashable:
    found = decode(raw)
    largest = max(abs(found.minimum), abs(found.maximum))
    return math.frexp(largest)[1] // 8, found.minimum < 0, bool(found.masked)


def _rounded(value: object) -> object:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    # Kernels have paths of their own for 0, 1/2, 2 and their like.
    if not isinstance(value, float) or (abs(value) <= 8 and (2 * value).is_integer()):
        return value
    return value < 0, math.frexp(value)[1] // 4
