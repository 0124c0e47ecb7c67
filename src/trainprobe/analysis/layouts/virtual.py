"""Builds steps that no process recorded, for the comparison to read as it reads any other."""

from collections.abc import Hashable
from typing import Any

from trainprobe.schema.records import (
    NONE,
    Call,
    Kind,
    Origin,
    Phase,
    Signature,
    Spec,
    StepEnd,
    Tables,
    Value,
)
from trainprobe.schema.run import Step, nothing_saved


class VirtualRun:
    def __init__(self) -> None:
        self.tables = Tables()
        self._specs: dict[Spec, int] = {}
        self._signatures: dict[str, int] = {}
        self._weights: dict[Hashable, int] = {}  # the latest value of each, in this step
        self._earlier: dict[Hashable, int] = {}
        self.step = self.begin_step(0, None)

    def begin_step(self, number: int, end: StepEnd | None) -> Step:
        self._earlier, self._weights = self._weights, {}
        self.step = Step(number, 0, self.tables, nothing_saved, end=end)
        return self.step

    def add_value(
        self, dtype: str, shape: tuple[int, ...], fingerprint: bytes, weight: Hashable = None
    ) -> int:
        """The values of one `weight` are linked, as those of one tensor would be."""
        spec = Spec(dtype, shape, (), "cpu")
        if spec not in self._specs:
            self._specs[spec] = len(self.tables.specs)
            self.tables.specs.append(spec)
        value = Value(self._specs[spec], fingerprint, origin=Origin.EXTERNAL)
        if weight in self._weights:
            value.origin, value.sources = Origin.REFRESHED, (self._weights[weight],)
        else:
            value.prior = self._earlier.get(weight, NONE)
        if weight is not None:
            self._weights[weight] = len(self.step.values)
        self.step.values.append(value)
        return len(self.step.values) - 1

    def add_call(
        self,
        kind: Kind,
        name: str,
        phase: Phase,
        module: int,
        inputs: dict[str, int],
        scope: int = NONE,
        arguments: dict[str, Any] | None = None,
        requires_grad: bool = False,
    ) -> int:
        tracked = (0,) * requires_grad
        signature = Signature(kind, name, "", arguments or {}, tuple(inputs), requires_grad=tracked)
        index = self._signatures.setdefault(repr(signature), len(self.tables.signatures))
        if index == len(self.tables.signatures):
            self.tables.signatures.append(signature)
        self.step.calls.append(Call(index, phase, module, scope, NONE, tuple(inputs.values())))
        return len(self.step.calls) - 1
