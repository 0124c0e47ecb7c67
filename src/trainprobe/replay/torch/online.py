"""Checks each operator while the training runs."""

from typing import Any

import torch

from trainprobe.capture.journal import Journal
from trainprobe.capture.torch.context import Conclude
from trainprobe.capture.torch.operator_traits import OperatorTraits, take_apart
from trainprobe.capture.torch.settings import reduced_precision
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import copy_to_host
from trainprobe.replay import standards
from trainprobe.replay.evidence import Evidence, Values, stating
from trainprobe.replay.examination import MAX_ELEMENTS, examine, verdict
from trainprobe.replay.invocation import Input, Invocation, is_contiguous
from trainprobe.replay.torch import internals
from trainprobe.replay.torch.kernel import TorchKernel, is_replayable
from trainprobe.schema.records import Check, Signature


class OnlineChecker:
    def __init__(self) -> None:
        self._kernels: dict[OperatorTraits, TorchKernel] = {}
        self._evidence = Evidence()

    def __call__(
        self, traits: OperatorTraits, signature: Signature, args: Any, kwargs: dict[str, Any]
    ) -> Conclude | None:
        if not standards.computes(signature):
            return None
        tensors: list[torch.Tensor] = []
        take_apart((*args, *kwargs.values()), tensors, [])
        if reason := standards.exemption(signature):
            return stating("exempt", reason)
        try:
            with private.unobserved():
                if reason := obstacle(traits, tensors):
                    return stating("unchecked", reason)
                call = snapshot(signature, tensors, kwargs.get("device"))
                effects = side_effects(call)
        except Exception as error:  # out of memory, or a tensor whose storage has been freed
            return stating("unchecked", f"its inputs could not be copied ({type(error).__name__})")
        if traits not in self._kernels:
            self._kernels[traits] = TorchKernel(traits)
        kernel = self._kernels[traits]

        def conclude(result: Any, index: int, values: Values, journal: Journal) -> None:
            def check() -> Check:
                with private.unobserved():
                    return examined(kernel, call, result, tensors, effects)

            self._evidence.add(check, call, index, values, journal)

        return conclude


def obstacle(traits: OperatorTraits, tensors: list[torch.Tensor]) -> str:
    """Why a call cannot be checked while it runs, or "" if it can."""
    if private.schema(traits.operator) is None:
        return "it runs a graph of other operators"
    if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
        return "it is being captured into a CUDA graph"
    if not all(map(is_replayable, tensors)):
        return "it takes a sparse, quantised, meta or subclass tensor"
    return "it is too large" if any(tensor.numel() > MAX_ELEMENTS for tensor in tensors) else ""


def snapshot(signature: Signature, tensors: list[torch.Tensor], device: Any) -> Invocation:
    """Taken before the call, which may overwrite its inputs."""
    inputs = {}
    for slot, tensor in enumerate(tensors):
        strides = None if is_contiguous(tuple(tensor.shape), tensor.stride()) else tensor.stride()
        inputs[slot] = Input(copy_to_host(tensor), strides, str(tensor.device))
    devices = [*(each.device for each in inputs.values()), str(device or "cpu")]
    own = next((each for each in devices if each != "cpu"), "cpu")
    return Invocation(signature, inputs, own, reduced_precision=reduced_precision())


def side_effects(call: Invocation) -> tuple[list[object], int] | None:
    """A custom operator need not declare that it draws numbers or communicates."""
    if standards.is_stock(call.signature):
        return None
    return internals.random_state(call.device), internals.collectives_so_far()


def examined(
    kernel: TorchKernel,
    call: Invocation,
    result: Any,
    tensors: list[torch.Tensor],
    before: tuple[list[object], int] | None,
) -> Check:
    """`before` is what `side_effects` gave before the call ran."""
    after = side_effects(call)
    if before and after and before != after:
        drew = before[1] == after[1]
        return verdict("exempt", standards.DRAWS if drew else standards.COMMUNICATES).check
    results = kernel.results(result, call.signature, dict(enumerate(tensors)))
    if not all(map(is_replayable, results.values())):
        return verdict("unchecked", "it gives a sparse, quantised, meta or subclass tensor").check
    return examine(kernel, call, {k: copy_to_host(v) for k, v in results.items()}).check
