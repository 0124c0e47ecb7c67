"""Runs a MindSpore kernel, or its backward, from a description of its call."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.operators.mindspore import SCRATCH, operator_of
from trainprobe.replay.conditioning import downcasts_its_inputs, widened
from trainprobe.replay.invocation import (
    Array,
    CannotRunError,
    DrawsError,
    Input,
    Invocation,
    Results,
)
from trainprobe.replay.mindspore import internals
from trainprobe.replay.mindspore.launches import launch_of, restored
from trainprobe.replay.mindspore.references import GRADIENTS, SHIPPED
from trainprobe.replay.registry import REGISTERED
from trainprobe.replay.standards import DRAWS, is_stock
from trainprobe.schema.dtypes import is_discrete, roundoff
from trainprobe.schema.records import Signature

NO_REFERENCE = "it has no reference in float64: register one"
_TARGETS = {"cpu": "CPU", "gpu": "GPU", "cuda": "GPU", "ascend": "Ascend", "npu": "Ascend"}
_REACHES_OUT = re.compile(r"Dump|Print|Summary|Save|File|^Py|GetNext|Queue|Generator")
_NEXT_HIGHER_PRECISION = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}
_HIGHEST_PRECISION = dict.fromkeys(_NEXT_HIGHER_PRECISION, "float64")
Tensors = Mapping[int, Any]


def target_of(device: str) -> str:
    return _TARGETS.get(device.partition(":")[0].lower(), "")


def is_own_device(device: str) -> bool:
    return bool(target_of(device) == ms.get_context("device_target"))


class MindSporeKernel:
    def __init__(self, signature: Signature) -> None:
        self.launch = launch = launch_of(signature)
        self._signature, self._operator = signature, operator_of(launch.kernel)
        name = f"mindspore.{launch.custom or launch.kernel}"
        self._registered = None if launch.is_backward else REGISTERED.get(name)
        shipped = (GRADIENTS if launch.is_backward else SHIPPED).get(launch.kernel)
        self._function = self._registered or shipped
        self._callable: Callable[..., Any] | None = None
        self._positions: dict[str, list[int]] = {}

    @property
    def has_reference(self) -> bool:
        return self._function is not None

    @property
    def needs_real_results(self) -> bool:
        """The other shipped references agree with their kernels whatever the forward results."""
        return self._registered is not None or self.launch.kernel == "GroupNormGrad"

    def result_name(self, name: str) -> str:
        """A result that is an argument written in place goes by that argument's name."""
        if self.launch.kernel == "DropoutGrad":
            return "out"
        written = self._signature.written
        return self._signature.inputs[written[0]] if name == "out" and written else name

    def position(self, name: str, call: Invocation) -> list[int] | None:
        """The indices that lead to a result in what `run` got back. None: it is an input."""
        return self._positions.get(name)

    def run(self, call: Invocation, wider: bool = False) -> Results:
        if not is_own_device(call.device):
            raise CannotRunError("MindSpore can use only one device in a process")
        return self._run(call, _NEXT_HIGHER_PRECISION if wider else {}, "running it")

    def reference(self, call: Invocation, like: Results) -> Results:
        if self._function is None:
            return self._by_itself(call, like)
        arrays = {
            s: widened(x.array) if x.is_float else x.array.copy() for s, x in call.inputs.items()
        }
        launch = launch_of(call.signature)  # its scalars may have been changed
        with contained("its float64 reference"), np.errstate(all="ignore"):
            given = [arrays[max(arrays)]] if launch.is_backward else []
            given += restored(launch.given, arrays, str)
            wanted = inspect.getfullargspec(self._function).kwonlyargs if launch.attributes else ()
            keywords = {
                k: restored(v, {}, str) for k, v in launch.attributes.items() if k in wanted
            }
            with internals.watched_random_state(self._registered is not None):
                found = self._named(self._function(*given, **keywords), arrays)
            return {name: _settled(x, like[name]) for name, x in found.items() if name in like}

    def _run(self, call: Invocation, types: Mapping[str, str], what: str) -> Results:
        def type_number(name: str) -> int:
            return internals.type_number(types.get(name, name))

        launch = launch_of(call.signature)
        with contained(what):
            tensors = {slot: _placed(each, types) for slot, each in call.inputs.items()}
            given = restored(launch.given, tensors, type_number)
            found = self._operate(list(given), tensors)
            return {name: internals.as_array(tensor) for name, tensor in found.items()}

    def _operate(self, given: list[Any], tensors: Tensors) -> dict[str, Any]:
        operator = self._find()
        if self.launch.is_backward:
            wanted = [int(name.removeprefix("out")) for name in self._signature.outputs]
            found = internals.backward(operator, given, wanted, tensors[max(tensors)])
            self._positions = {f"out{index}": [index] for index in wanted}
            return {f"out{index}": tensor for index, tensor in found.items()}
        with internals.watched_random_state(bool(self.launch.custom)) as has_drawn:
            returned = operator(*given)
            if has_drawn():
                raise DrawsError(DRAWS)
        return self._named(returned, tensors)

    def _find(self) -> Callable[..., Any]:
        """Names are only ever looked up."""
        launch = self.launch
        if _REACHES_OUT.search(launch.kernel) or not launch.kernel.isalnum():
            raise CannotRunError("it is not a kernel that can be replayed")
        if self._callable is None and launch.kernel == "Custom":
            self._callable = internals.find_custom(launch.custom)
        elif self._callable is None:
            attributes = {
                k: restored(v, {}, internals.type_of) for k, v in launch.attributes.items()
            }
            self._callable = internals.find_operator(launch.kernel, attributes)
        return self._callable

    def _named(self, returned: Any, tensors: Tensors) -> dict[str, Any]:
        """As the recorder names them."""
        signature, several = self._signature, isinstance(returned, tuple | list)
        items = list(returned) if several else [returned]
        found = {signature.inputs[slot]: tensors[slot] for slot in signature.written}
        if found and "batch_norm" not in signature.name:
            return found  # it hands back what it has written
        count = max(len(items), len(signature.outputs))  # a reference may stop early
        if signature.arguments.get("training") is False and not self.launch.is_backward:
            del items[1:]  # a norm leaves its statistics unset
        for index, item in enumerate(items):
            name = f"out{index}" if self.launch.is_backward else self._operator.result(index, count)
            if item is not None and name not in (SCRATCH, "variance"):
                found[name], self._positions[name] = item, [index] * several
        return found

    def _by_itself(self, call: Invocation, like: Results) -> Results:
        """A compiled custom kernel would read float64 as its own dtype."""
        if call.device != "cpu" or getattr(self._find(), "func_type", "pyfunc") != "pyfunc":
            raise CannotRunError(NO_REFERENCE)

        def wide(changed: Invocation) -> Results:
            try:
                return self._run(changed, _HIGHEST_PRECISION, "it")
            except DrawsError:
                raise
            except CannotRunError:
                raise CannotRunError(NO_REFERENCE) from None

        found = wide(call)
        for name, array in found.items() if is_stock(call.signature) else ():
            # Some kernels take float64, and compute in fp32. Others are tested for that later.
            if name in like and like[name].dtype.name == "float32" and call.floats():
                if np.array_equal(array, array.astype(np.float32), equal_nan=True):
                    unit = roundoff("float32")
                    if downcasts_its_inputs(call, lambda x, key=name: wide(x)[key], array, unit):  # type: ignore[misc]
                        raise CannotRunError(NO_REFERENCE)
        return found


@contextmanager
def contained(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except CannotRunError:
        raise
    except Exception as error:
        text = next((line for line in str(error).splitlines() if line.strip("- ")), "")
        cause = f"{type(error).__name__}: {text.strip('- ').split('. ')[0][:160]}"
        raise CannotRunError(f"{what} raised {cause.removesuffix(': ')}") from None


def _placed(given: Input, types: Mapping[str, str]) -> Any:
    """A reference gets contiguous inputs."""
    name = given.array.dtype.name
    array = given.array.astype(types[name]) if name in types else given.array
    return internals.as_tensor(array, None if types is _HIGHEST_PRECISION else given.strides)


def _settled(predicted: Any, actual: Array) -> Array:
    """What is masked may be anything, and so is taken from the kernel."""
    if np.ma.isMaskedArray(predicted) and predicted.shape == actual.shape:
        predicted = np.where(predicted.mask, widened(actual), predicted.data)
    array = np.asarray(predicted, order="C")
    return array.astype(actual.dtype) if is_discrete(actual.dtype.name) else widened(array)
