"""Measures what goes into the collectives of torch.distributed, and what comes out."""

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.capture.monitor.sampling import MOST_CALLS, MOST_TENSORS
from trainprobe.capture.patching import Patch
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch.monitor.sampler import Sampler
from trainprobe.schema.history import COLLECTIVE, Key
from trainprobe.schema.source_lines import location

# The places of each one's input and output among its arguments.
_PLACES = {
    **dict.fromkeys(("all_reduce", "reduce"), (0, 0)),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single"), (1, 0)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), (1, 0)),
    **dict.fromkeys(("all_to_all", "all_to_all_single"), (1, 0)),
    **dict.fromkeys(("broadcast", "recv", "scatter"), (None, 0)),
    **dict.fromkeys(("send", "gather"), (0, None)),
}


class Collectives:
    """Patches names, since a dispatch mode would slow every operator."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._undo = sampler, ExitStack()
        self._turns: Counter[str] = Counter()

    def look(self) -> None:
        self.remove()
        for name, places in _PLACES.items():
            if function := getattr(torch.distributed, name, None):
                observed = self._observed(name, function, *places)
                self._undo.enter_context(Patch(torch.distributed, name, observed))

    def remove(self) -> None:
        self._undo.close()
        self._turns = Counter()

    def _observed(
        self, name: str, function: Any, source: int | None, target: int | None
    ) -> Callable[..., Any]:
        parameters, turns = _parameters(function), self._turns

        @functools.wraps(function)
        def observed(*args: Any, **kwargs: Any) -> Any:
            # Another patch may lie on top, and still call this one after its step.
            if torch.compiler.is_compiling() or turns is not self._turns:
                return function(*args, **kwargs)
            caller, given = sys._getframe(1), dict(zip(parameters, args, strict=False)) | kwargs
            place = f"{name} at {location(caller.f_code.co_filename, caller.f_lineno)}"
            turn, self._turns[place] = self._turns[place], self._turns[place] + 1
            if source is not None:
                value = given.get(parameters[source])
                self._sampler.guarded(self._measure, f"{place}.input", turn, value)
            result = function(*args, **kwargs)
            # Waiting for the result would change the schedule.
            if target is not None and not given.get("async_op"):
                value = given.get(parameters[target])
                self._sampler.guarded(self._measure, f"{place}.output", turn, value)
            return result

        return observed

    def _measure(self, name: str, turn: int, value: Any) -> None:
        tensors = flattened(value=value).tensors[: MOST_TENSORS * (turn < MOST_CALLS)]
        for index, tensor in enumerate(tensors):
            self._sampler.tensor(Key(COLLECTIVE, f"{name}{index or ''}", turn), tensor)


@functools.cache
def _parameters(function: Any) -> list[str]:
    return [*inspect.signature(function).parameters, "", ""]
