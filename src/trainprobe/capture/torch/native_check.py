"""Tries a new build in a child process: it must train the same bits, and record as its twin."""

import gc
import os
import resource
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainprobe.capture.backend import RecordingRequest
from trainprobe.capture.native import build
from trainprobe.capture.options import Options
from trainprobe.capture.torch.interception import IN_PYTHON
from trainprobe.capture.torch.native_recorder import twins_of
from trainprobe.capture.torch.recorder import TorchRecorder
from trainprobe.capture.torch.twins import Twins
from trainprobe.schema.records import NONE
from trainprobe.schema.run import Step
from trainprobe.store.reader import open_run


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout())
        self.head = nn.Linear(8, 3)

    def forward(self, x: torch.Tensor) -> Any:
        with suppress(RuntimeError):
            x.mm(x)  # the shapes do not fit
        with torch.autocast("cpu", torch.bfloat16):
            return self.head(checkpoint(self.block, x, use_reentrant=True))


def main(path: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would fill the job's disk
    torch.set_num_threads(1)
    check(twins_of(build.load(Path(path))))
    os.write(1, b"check passed\n")


def check(native: Twins) -> None:
    """Raises AssertionError."""
    unrecorded = _train(nullcontext)
    for depth in "operators", "modules":
        (weights, calls), (_, twins_calls) = (_recorded(t, depth) for t in (native, IN_PYTHON))
        if not all(map(torch.equal, weights, unrecorded)):
            raise AssertionError("the weights differ from those of an unrecorded training")
        for own, twins in zip(calls, twins_calls, strict=True):
            if own != twins:
                raise AssertionError(f"it records\n{own}\nwhere its twin records\n{twins}")
    gc.collect()


@contextmanager
def _recording(twins: Twins, model: Any, folder: Path, options: Options) -> Iterator[None]:
    request = RecordingRequest(model, folder, options, False, None, None, None, None)
    recorder = TorchRecorder(request, None, twins)
    try:
        yield
    finally:
        recorder.close("")


def _recorded(twins: Twins, depth: str) -> tuple[list[torch.Tensor], list[Any]]:
    with tempfile.TemporaryDirectory(prefix="trainprobe") as folder:
        weights = _train(lambda model: _recording(twins, model, Path(folder), Options(depth=depth)))
        (process,) = open_run(Path(folder)).processes.values()
        if process.problem or not process.step_numbers:
            raise AssertionError(process.problem or "nothing was recorded")
        steps = map(process.step, process.step_numbers)
        return weights, [record for step in steps for record in spelled_out(step)]


def _train(around: Callable[[nn.Module], AbstractContextManager[Any]]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    model, batch = _Model(), torch.randn(6, 8, requires_grad=True)
    weights: list[Any] = list(model.parameters())
    with around(model):
        for _ in range(2):
            model(batch).float().square().mean().backward()
            with torch.no_grad():  # an optimizer would import the compiler, which takes seconds
                torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-0.1)
    return weights


def spelled_out(step: Step) -> Iterator[Any]:
    """All of a step's records, with table entries in place of their numbers."""
    tables = step.tables
    for call in step.calls:
        place, lines = call.place, []
        while place != NONE:
            lines.append(replace(tables.places[place], caller=NONE))
            place = tables.places[place].caller
        yield tables.signatures[call.signature], lines, replace(call, signature=NONE, place=NONE)
    for value in step.values:
        yield tables.specs[value.spec], replace(value, spec=NONE)
    yield from (*step.notes, *step.updates, *step.transfers, *step.shares, *step.replicas)
    yield sorted(step.tensors), step.checks, step.end
