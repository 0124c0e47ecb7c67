"""Checks each kernel while the training runs."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import mindspore as ms
from msgspec.structs import replace

from trainprobe.capture.journal import Journal
from trainprobe.capture.mindspore import elements
from trainprobe.capture.mindspore.context import Conclude, Rerun
from trainprobe.capture.mindspore.private import unobserved
from trainprobe.operators.mindspore import Operator
from trainprobe.replay import standards
from trainprobe.replay.evidence import Evidence, Values, stating
from trainprobe.replay.examination import MAX_ELEMENTS, examine
from trainprobe.replay.invocation import Array, Input, Invocation, Results, is_contiguous
from trainprobe.replay.mindspore import internals
from trainprobe.replay.mindspore.kernel import NO_REFERENCE, MindSporeKernel, contained
from trainprobe.replay.mindspore.launches import backward_of, dropout_backward
from trainprobe.replay.mindspore.references import GRADIENTS
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.records import GRAD_ENABLED, Check, Kind, Signature


class _LiveKernel(MindSporeKernel):
    """Runs the training's own primitive, whose attributes need not have been recorded."""

    def __init__(self, signature: Signature, rerun: Rerun) -> None:
        super().__init__(signature)
        self._rerun = rerun

    def run(self, call: Invocation, wider: bool = False) -> Results:
        with contained("running it"), internals.watched_random_state(bool(self.launch.custom)):
            tensors = [internals.as_tensor(x.array, x.strides) for x in call.inputs.values()]
            found = self._rerun(tensors)
            written = {call.signature.inputs[s]: tensors[s] for s in call.signature.written}
            return _on_host(self, found) | _on_host(self, written)


class _Forward(NamedTuple):
    call: Invocation
    values: Values
    mask: Input | None  # of a dropout


class OnlineChecker:
    """A kernel without a reference is never run here: it may have a state, or fail in float64 in
    a way that reaches the training. `check` tries it afterwards, in a process of its own."""

    def __init__(self) -> None:
        self._evidence = Evidence()
        self._step, self._forward = -1, dict[tuple[int, str], _Forward]()  # until their backward

    def __call__(
        self, operator: Operator, signature: Signature, tensors: list[Any], rerun: Rerun
    ) -> Conclude | None:
        if not standards.computes(signature):
            return None
        exemption = standards.exemption(signature)
        if exemption and operator.kernel != "Dropout":
            return stating("exempt", exemption)
        is_known = _LiveKernel(signature, rerun).has_reference
        if not (is_known or exemption):
            return stating("unchecked", NO_REFERENCE)
        if isinstance(inputs := _snapshot(tensors), str):
            return stating("unchecked", inputs)
        device = next((each.device for each in inputs if each.device != "cpu"), _own_device())
        call = Invocation(signature, dict(enumerate(inputs)), device)

        def conclude(results: dict[str, Any], index: int, values: Values, journal: Journal) -> None:
            if self._step != journal.step:
                self._step, self._forward = journal.step, {}
            if signature.traits & GRAD_ENABLED and operator.kernel in GRADIENTS:
                self._forward[index, operator.kernel] = _Forward(call, values, None)
            if not exemption:
                named = replace(signature, outputs=tuple(results))
                return self._judge(_LiveKernel(named, rerun), call, results, index, values, journal)
            journal.add_check(Check(index, "exempt", reason=exemption))
            if signature.traits & GRAD_ENABLED and isinstance(
                mask := _snapshot([results["mask"]]), list
            ):
                self._forward[index, operator.kernel] = _Forward(call, (), mask[0])

        return conclude

    def before_backward(self, node: str, name: str, forward: int, gradient: Any) -> Conclude | None:
        """For a node of autograd, whose kernels may not be seen. `forward` is a call's number."""
        kept = self._forward.pop((forward, node), None)
        if kept is None or not isinstance(gradient, ms.Tensor):
            return None
        if isinstance(inputs := _snapshot([gradient]), str):
            return stating("unchecked", inputs)
        like = Signature(Kind.OPERATOR, name)
        if kept.mask is None:
            call = backward_of(kept.call, inputs[0], like)
        else:
            call = dropout_backward(kept.call, inputs[0], kept.mask, like)

        def conclude(results: dict[str, Any], index: int, values: Values, journal: Journal) -> None:
            kernel = MindSporeKernel(call.signature)
            self._judge(kernel, call, results, index, (*kept.values, *values), journal)

        return conclude

    def _judge(
        self,
        kernel: MindSporeKernel,
        call: Invocation,
        results: dict[str, Any],
        index: int,
        values: Values,
        journal: Journal,
    ) -> None:
        def check() -> Check:
            repeats = int(isinstance(kernel, _LiveKernel))  # no backward runs inside the training's
            with unobserved():
                return examine(kernel, call, _on_host(kernel, results), repeats).check

        self._evidence.add(check, call, index, values, journal)


@cache
def _own_device() -> str:
    return elements.device_name(ms.get_context("device_target"))


def _snapshot(tensors: Sequence[Any]) -> list[Input] | str:
    """Taken before the call, which may overwrite its inputs. A text says why it cannot be."""
    if any(tensor.size > MAX_ELEMENTS for tensor in tensors):
        return "it is too large"
    if any(numpy_dtype(elements.dtype_name(tensor.dtype)) is None for tensor in tensors):
        return "it takes a tensor of strings or quantised numbers"
    inputs = []
    try:
        for tensor in tensors:
            strides, device = tuple(tensor.stride()), elements.device_name(tensor.device)
            with unobserved():
                array = internals.as_array(tensor)
            inputs.append(
                Input(array, None if is_contiguous(array.shape, strides) else strides, device)
            )
    except Exception as error:  # out of memory, or a tensor whose storage has been freed
        return f"its inputs could not be copied ({type(error).__name__})"
    return inputs


def _on_host(kernel: MindSporeKernel, results: dict[str, Any]) -> dict[str, Array]:
    return {
        kernel.result_name(name): internals.as_array(each) if isinstance(each, ms.Tensor) else each
        for name, each in results.items()
    }
