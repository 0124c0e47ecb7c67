"""Turns a call of a stored run into one that can be run again."""

import numpy as np

from trainprobe.numerics.fingerprint import decode
from trainprobe.replay.examination import MAX_ELEMENTS
from trainprobe.replay.generation import generate
from trainprobe.replay.invocation import (
    Array,
    CannotRunError,
    Input,
    Invocation,
    Results,
    fitted,
    is_contiguous,
)
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.hidden import holds_hidden
from trainprobe.schema.records import Origin
from trainprobe.schema.run import Step

SAVED, GENERATED = "saved", "generated"
_UNUSUAL_FORMS = ("sparse", "meta", "fake", "nested", "transformed", "mkldnn")


def device_of(step: Step, index: int) -> str:
    call = step.calls[index]
    devices = (step.spec(value).device for value in (*call.inputs, *call.outputs))
    return next((device for device in devices if device != "cpu"), "cpu")


def has_saved_inputs(step: Step, index: int) -> bool:
    unread = step.signature(index).unread
    values = enumerate(step.calls[index].inputs)
    return all(step.saved(v) or not step.size(v) for slot, v in values if slot not in unread)


def rebuild(step: Step, index: int) -> tuple[Invocation, str]:
    """The call, and where its inputs come from. Generated ones are the same on every machine."""
    signature, inputs = step.signature(index), {}
    if holds_hidden(signature.arguments):
        raise CannotRunError("it takes text that the run hides: record with check=True")
    by_value: dict[int, Array] = {}
    chance = np.random.default_rng([step.number, index])
    for slot, value in enumerate(step.calls[index].inputs):
        spec = step.spec(value)
        dtype = numpy_dtype(spec.dtype)
        if dtype is None or spec.form.startswith(_UNUSUAL_FORMS):
            raise CannotRunError("it takes a sparse, quantised, meta or subclass tensor")
        extent = sum(n * abs(stride) for n, stride in zip(spec.shape, spec.strides, strict=False))
        if max(step.size(value), extent // 8) > MAX_ELEMENTS:
            raise CannotRunError("it is too large")
        strides = None if is_contiguous(spec.shape, spec.strides) else spec.strides
        array: Array | None
        if slot in signature.unread or not step.size(value):
            array = np.zeros(spec.shape, dtype)
        elif value in by_value:
            array = by_value[value]
        elif (array := step.tensor(value)) is not None:
            array = by_value[value] = np.array(array)
        elif raw := step.values[value].fingerprint:
            name, ignored = signature.inputs[slot], signature.arguments.get("ignore_index")
            array = generate(decode(raw), spec.shape, dtype, chance, name, ignored)
            array = by_value[value] = fitted(array, strides)
        else:
            raise CannotRunError("the values of its inputs were not recorded")
        inputs[slot] = Input(array, strides, spec.device)
    reduced = step.end.reduced_precision if step.end else ()
    call = Invocation(signature, inputs, device_of(step, index), reduced_precision=reduced)
    return call, SAVED if has_saved_inputs(step, index) else GENERATED


def saved_results(step: Step, index: int) -> Results | None:
    """What the recorded device gave, if all of it was saved."""
    results = {}
    for name, value in zip(step.signature(index).outputs, step.calls[index].outputs, strict=True):
        if step.values[value].origin != Origin.UNINITIALISED:
            if (array := step.tensor(value)) is None:
                return None
            results[name] = np.asarray(array)
    return results
