"""Replaces modules' inputs with those that a reference run saved."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from trainprobe.capture.nested import Flattened
from trainprobe.capture.selection import PatternSet, enclosing_paths
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import from_host
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import RECOMPUTED, Kind
from trainprobe.schema.run import WRAPPER_NAMES, Step, bare_path
from trainprobe.store.reader import open_run
from trainprobe.store.redaction.scalars import redact_path

_Key = tuple[int, str]  # a model's number, and a path in it


class OverrideInput(torch.autograd.Function):
    """The gradient of an overriding input flows on to the input that it has replaced."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, override: list[torch.Tensor]) -> torch.Tensor:
        return override[0]  # in a list, or autograd would take the result for a view of an input

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


class InputOverride:
    def __init__(
        self,
        folder: Path,
        patterns: tuple[str, ...],
        rank: int,
        is_recorded: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._reference, self._warn = open_run(folder).processes.get(rank), warn
        self._numbers = set(self._reference.step_numbers if self._reference else ())
        if is_recorded and not self._numbers:
            raise TrainprobeError(
                f"inputs_from: {folder} has no steps of rank {rank}. Record it first."
            )
        self._check_saved(folder, patterns)
        self._number = -1
        self._step: Step | None = None
        self._calls: dict[_Key, list[int]] = {}
        self._marks: dict[_Key, list[float]] = defaultdict(list)  # of this step's calls so far

    def replacements(
        self, number: int, model: int, path: str, leaves: Flattened
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each floating input of one call, and what takes its place."""
        floating = {
            redact_path(name): leaf
            for name, leaf in zip(leaves.names, leaves.tensors, strict=True)
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        }
        step, key = self._open(number), (model, bare_path(path))
        if step is None:
            self._keeps_own("some steps of this rank")
            return []
        count = self._count(key, list(floating.values()))
        if count >= len(self._calls.get(key, ())):
            if floating:
                self._keeps_own(f"a call of {path or 'the model'}")
            return []
        call = self._calls[key][count]
        saved = dict(zip(step.signature(call).inputs, step.calls[call].inputs, strict=True))
        pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for name, own in floating.items():
            array = step.tensor(saved[name]) if name in saved else None
            if array is None or array.shape != tuple(own.shape):
                self._keeps_own(f"{name} of {path or 'the model'} in this shape")
            elif id(own) not in pairs:
                differentiable = torch.is_grad_enabled()
                with private.unobserved():
                    override = torch.empty_like(own).copy_(from_host(array).to(own.dtype))
                    with torch.set_grad_enabled(differentiable):
                        pairs[id(own)] = own, OverrideInput.apply(own, [override])
        return list(pairs.values())

    def _count(self, key: _Key, inputs: list[torch.Tensor]) -> int:
        """Which of its module's calls this is. A recomputed call is known by its inputs."""
        with private.unobserved():
            mark = sum(float(tensor.float().abs().sum()) for tensor in inputs)
        marks, mark = self._marks[key], mark if math.isfinite(mark) else -1.0
        if private.graph_task() != -1 and marks:
            return min(reversed(range(len(marks))), key=lambda index: abs(marks[index] - mark))
        marks.append(mark)
        return len(marks) - 1

    def _open(self, number: int) -> Step | None:
        if number != self._number:
            self._number, self._step, self._calls = number, None, {}
            self._marks.clear()
            if self._reference is not None and number in self._numbers:
                self._step = self._reference.step(number)
                for key, _, call in _module_calls(self._step):
                    self._calls.setdefault(key, []).append(call)
        return self._step

    def _check_saved(self, folder: Path, patterns: tuple[str, ...]) -> None:
        chosen, lacking = PatternSet("", patterns), {}
        saved: set[_Key] = set()
        for step in map(self._reference.step, sorted(self._numbers)) if self._reference else ():
            for key, path, call in _module_calls(step):
                if chosen.matches([*enclosing_paths(path), *enclosing_paths(key[1])]):
                    values = step.calls[call].inputs
                    floating = [v for v in values if not is_discrete(step.spec(v).dtype)]
                    if all(map(step.saved, floating)):
                        saved.add(key)
                    lacking[key] = path
            lacking = {key: path for key, path in lacking.items() if key not in saved}
            if not lacking:
                return
        for path in lacking.values():
            raise TrainprobeError(
                f"inputs_from: {folder} has not saved the inputs of {path or 'the model'}. Record "
                f"it with --tensors {shlex.quote(','.join(patterns))} (tensors= in Python), "
                "and a tensor budget that holds them."
            )

    def _keeps_own(self, what: str) -> None:
        self._warn(
            f"inputs_from: the reference has no counterpart of {what}, "
            "so this run keeps its own inputs there"
        )


def _module_calls(step: Step) -> Iterator[tuple[_Key, str, int]]:
    wrappers = {m.parent for m in step.tables.modules if m.name in WRAPPER_NAMES}
    for index, call in enumerate(step.calls):
        if step.signature(index).kind == Kind.ENTER and not call.flags & RECOMPUTED:
            module = step.tables.modules[call.module]
            if call.module not in wrappers:
                yield (module.model, bare_path(module.path)), module.path, index
