"""Starts a run from another's saved weights and batches."""

from collections.abc import Iterator
from pathlib import Path

import torch

from trainprobe.capture.nested import Flattened
from trainprobe.capture.recording import BATCH
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import from_host
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import Process, Step, bare_path
from trainprobe.store.reader import open_run
from trainprobe.store.redaction.scalars import redact_path


def open_start_run(folder: Path, rank: int) -> Process:
    process = open_run(folder).processes.get(rank)
    if process is None or not process.step_numbers:
        raise TrainprobeError(f"start_from: {folder} has no steps of rank {rank}. Record it first.")
    options = process.header.options
    if not (options.get("save_start") or "*" in options.get("tensors", ())):
        raise TrainprobeError(
            f"start_from: {folder} does not hold its weights and batches. "
            "Record it with save_start=True (--save-start)."
        )
    return process


class StartFromRun:
    """Overwrites tensors in place, so that optimizers and views keep pointing at them."""

    def __init__(self, context: Context, source_run: Process) -> None:
        self._context, self._source_run = context, source_run
        self._step: Step | None = None
        self._replaced: set[int] = set()  # modules whose weights have been replaced
        self._batches = self._saved_batches()

    def before_forward(self, token: int, inputs: Flattened) -> None:
        number = self._context.journal.step
        if number not in self._source_run.step_numbers:
            self._missing(f"step {number}")
            return
        if self._step is None or self._step.number != number:
            self._step = self._source_run.step(number)
        step = self._step
        self._replace_weights(step)
        calls = [index for index, call in enumerate(step.calls) if call.phase == Phase.INPUT]
        if token < len(calls):
            self._replace_leaves(inputs, step, calls[token])
        else:
            self._missing("as many model calls")

    def replace_batch(self, leaves: Flattened) -> None:
        found = next(self._batches, None)
        if found is None:
            self._missing("as many batches")
        else:
            self._replace_leaves(leaves, *found)

    def _saved_batches(self) -> Iterator[tuple[Step, int]]:
        for step in map(self._source_run.step, self._source_run.step_numbers):
            for index in range(len(step.calls)):
                if (step.signature(index).kind, step.signature(index).name) == (Kind.SAVED, BATCH):
                    yield step, index

    def _replace_weights(self, step: Step) -> None:
        models = self._context.models
        members = [
            m
            for buffers in (False, True)
            for m in models.tensors(buffers)
            if m[0].index not in self._replaced
        ]
        saved = {}
        for index, call in enumerate(step.calls if members else ()):
            if call.phase == Phase.PARAMETER and call.module != NONE:
                module = step.tables.modules[call.module]
                saved[module.model, bare_path(module.path), step.signature(index).name] = (
                    call.inputs[0]
                )
        for entry, name, tensor in members:
            self._replaced.add(entry.index)
            value = saved.get((entry.model, bare_path(entry.path), name))
            self._overwrite(tensor, step, value, f"{entry.path}.{name}".lstrip("."))

    def _replace_leaves(self, leaves: Flattened, step: Step, call: int) -> None:
        saved = dict(zip(step.signature(call).inputs, step.calls[call].inputs, strict=True))
        for name, leaf in zip(leaves.names, leaves.tensors, strict=True):
            # What another model has computed is a result, and must not be hidden.
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is None:
                self._overwrite(leaf, step, saved.get(redact_path(name)), name)

    def _overwrite(self, tensor: torch.Tensor, step: Step, value: int | None, name: str) -> None:
        array = None if value is None else step.tensor(value)
        if array is None or array.shape != tuple(tensor.shape):
            self._missing(f"{name} in this shape")
            return
        with private.unobserved():
            source, target = from_host(array), tensor.data
            for axis in (
                a for a, stride in enumerate(tensor.stride()) if not stride and tensor.shape[a]
            ):
                source, target = source.narrow(axis, 0, 1), target.narrow(axis, 0, 1)  # expanded
            target.copy_(source)
        self._context.values.replaced(tensor)

    def _missing(self, what: str) -> None:
        text = f"start_from: the other run has not saved {what}, so this run keeps its own"
        self._context.recording.warn_once("changed", text)
