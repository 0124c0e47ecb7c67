"""Writes kernels as the calls of a step. A kernel reads the latest tensor with equal contents."""

import math
import re
from collections.abc import Hashable

from trainprobe.formats.cann.kernels import Kernel
from trainprobe.formats.cann.names import operator_of
from trainprobe.formats.mindspore.dumped import Dumped
from trainprobe.formats.mindspore.translation import GraphTables
from trainprobe.formats.mindspore.values import Values
from trainprobe.formats.msprobe.tables import ROOT
from trainprobe.formats.msprobe.tensors import Tensor
from trainprobe.numerics.fingerprint import decode, has_nonfinite
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.records import (
    GRAD_ENABLED,
    NONE,
    RANDOM,
    Call,
    Kind,
    Note,
    Origin,
    Phase,
    Signature,
)
from trainprobe.schema.run import Step

_DRAWS = re.compile("Random|Dropout|DropOut|Bernoulli|Multinomial|Uniform|Normal(?![a-z])")
_BACKWARD = re.compile("Grad(?!ient)|Backward|Backprop|[.][Gg]radients_")
_UPDATES = re.compile("Apply(?!Rotary)|Adam|SGD|Sgd|Foreach|Lerp|Addc(mul|div)")
_UPDATES_UNSEEN = 'an update cannot be judged without its inputs. Dump with "dump_mode": "all"'


class Translation:
    def __init__(self, step: Step, tables: GraphTables, values: Values) -> None:
        self._step, self._tables, self._values = step, tables, values
        # What no later kernel computes anything from, by contents: its name, value and phase.
        self._results: dict[Hashable, tuple[str, int, Phase]] = {}
        self._trained: set[int] = set()  # sizes of gradients and updates, after step 0
        self._unjudged: Phase | None = None  # from this phase on

    def write(self, kernels: list[Kernel]) -> None:
        """A dump marks no outputs of the model, so all results that nothing reads count as such."""
        has_inputs = any(each.inputs for each in kernels)
        kernels = self._in_order(kernels) if has_inputs else kernels
        phases = _phases(kernels)
        if not has_inputs and Phase.OPTIMIZER in phases:
            # Updates turn noise into whole steps, and only inputs would show where there is noise.
            self._step.notes.append(Note("unpaired", _UPDATES_UNSEEN))
            self._unjudged = Phase.FORWARD if self._step.number else Phase.OPTIMIZER
        for kernel, phase in zip(kernels, phases, strict=True):
            if phase > Phase.FORWARD and self._step.number:
                made = self._described(kernel.outputs).values()
                self._trained.update(math.prod(x.shape) for x in made if not is_discrete(x.dtype))
        for kernel, phase in zip(kernels, phases, strict=True):
            self._kernel(kernel, phase, may_be_read=not has_inputs and kernel is not kernels[-1])
        for name, value, phase in self._results.values():
            signature = self._tables.listed(Signature(Kind.SAVED, name, inputs=("value",)))
            self._call(Call(signature, phase, NONE, NONE, NONE, (value,)), "")

    def _in_order(self, kernels: list[Kernel]) -> list[Kernel]:
        """Streams overtake each other by chance, so the clock decides only within one stream."""
        if len({each.file.stream for each in kernels}) < 2:
            return kernels
        made: dict[Hashable, int] = {}
        streams: dict[int, int] = {}
        depths: dict[Kernel, int] = {}
        for kernel in kernels:
            read = (made.get(x.contents, 0) for x in self._described(kernel.inputs).values())
            depth = 1 + max([streams.get(kernel.file.stream, 0), *read])
            depths[kernel] = streams[kernel.file.stream] = depth
            for tensor in self._described(kernel.outputs).values():
                made.setdefault(tensor.contents, depth)
        return sorted(kernels, key=lambda each: (depths[each], each.file.stream))

    def _described(self, side: dict[int, Dumped]) -> dict[int, Tensor]:
        found = ((slot, self._values.describe(side[slot])) for slot in sorted(side))
        return {slot: tensor for slot, tensor in found if tensor}

    def _kernel(self, kernel: Kernel, phase: Phase, may_be_read: bool) -> None:
        values, file = self._values, kernel.file
        read, made = self._described(kernel.inputs), self._described(kernel.outputs)
        inputs = {f"input{slot}": values.read(x, NONE, self._origin(x)) for slot, x in read.items()}
        outputs = {f"output{slot}": values.add(x, Origin.COMPUTED) for slot, x in made.items()}
        if made and self._unjudged is not None and phase >= self._unjudged:
            inputs = {"input0": values.add_unknown(next(iter(made.values())), Origin.CARRIED)}
        operator = operator_of(file.type, file.name)
        signature = Signature(
            Kind.OPERATOR, f"cann.{operator}", "kernel", {}, tuple(inputs), tuple(outputs),
            GRAD_ENABLED | RANDOM * bool(_DRAWS.search(f"{file.type} {operator}")),
        )  # fmt: skip
        call = Call(
            self._tables.listed(signature), phase, ROOT, NONE, NONE,
            tuple(inputs.values()), tuple(outputs.values()),
        )  # fmt: skip
        self._call(call, f"{file.type}.{file.name}")
        # TransData hands its input on once the layouts are undone, and may be in only one dump.
        handed_on = {x.contents for x in made.values()}
        for tensor in read.values() if made else ():
            if tensor.contents not in handed_on:
                self._results.pop(tensor.contents, None)
        shown = zip((made or read).values(), (outputs or inputs).items(), strict=True)
        for tensor, (name, value) in shown:
            if tensor.contents is not None and not (may_be_read and _is_masked(tensor)):
                self._results.setdefault(tensor.contents, (f"{name} of {operator}", value, phase))

    def _origin(self, tensor: Tensor) -> Origin:
        """Weights drift in earlier steps, and data does not. A weight has a gradient's size."""
        is_trained = math.prod(tensor.shape) in self._trained and not is_discrete(tensor.dtype)
        return Origin.CARRIED if is_trained else Origin.UNRECORDED

    def _call(self, call: Call, label: str) -> None:
        self._step.calls.append(call)
        self._step.labels.append(label)


def _phases(kernels: list[Kernel]) -> list[Phase]:
    """Only some kernels of backward have a name that says so."""
    names = [f"{each.file.type}.{each.file.name}" for each in kernels]
    backward = [index for index, name in enumerate(names) if _BACKWARD.search(name)]
    if not backward:
        return [Phase.FORWARD] * len(kernels)
    later = range(backward[-1] + 1, len(names))
    end = next((index for index in later if _UPDATES.search(names[index])), len(names))
    counts = backward[0], end - backward[0], len(names) - end
    phases = Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER
    return [phase for phase, count in zip(phases, counts, strict=True) for _ in range(count)]


def _is_masked(tensor: Tensor) -> bool:
    """Whether -Inf is all that is not finite in it, as in attention's scores."""
    if len(tensor.fingerprint) <= 8 or not has_nonfinite(tensor.fingerprint):
        return False
    found = decode(tensor.fingerprint)
    return not (found.nan or found.posinf)
