"""All that replaying needs of MindSpore's private interface."""

import contextlib
import gc
import pickle
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import _c_expression as native
from mindspore.ops.auto_generate import gen_ops_prim as generated

from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.elements import host_array
from trainprobe.replay.invocation import Array, CannotRunError

_ENTRY = "pyboost_"


def _kind(kernel: str) -> Any:
    for home in generated, ms.ops.operations, ms.ops.operations._grad_ops:
        kind = vars(home).get(kernel)
        if isinstance(kind, type) and issubclass(kind, ms.ops.Primitive):
            return kind
    return None


def is_generated(kernel: str) -> bool:
    """Such a kernel takes its settings as arguments."""
    return isinstance(vars(generated).get(kernel), type)


@cache
def entry_of(kernel: str) -> str:
    """The C++ function that PyNative mode calls. Older kernels have none, and share one way."""
    code = getattr(_kind(kernel).__call__, "__code__", None)
    names = code.co_names if code else ()
    return next((name.removeprefix(_ENTRY) for name in names if name.startswith(_ENTRY)), "")


def find_operator(kernel: str, attributes: dict[str, Any]) -> Callable[..., Any]:
    """It takes the arguments that a dispatch mode saw, which a subclass's call would add to."""
    if (kind := _kind(kernel)) is None:
        raise CannotRunError("this release of MindSpore does not offer it")
    if entry_of(kernel):
        entry, primitive = getattr(native, _ENTRY + entry_of(kernel)), ms.ops.Primitive(kernel)
        return lambda *given: entry(primitive, list(given))
    primitive = ms.ops.Primitive(kernel) if is_generated(kernel) else kind(**attributes)
    return partial(ms.ops.Primitive.__call__, primitive)


def find_custom(function: str) -> Any:
    customs = (each for each in gc.get_objects() if issubclass(type(each), ms.ops.Custom))
    for custom in customs:
        if getattr(custom, "attrs", {}).get("func_name") == function:
            return custom
    raise CannotRunError("it is not defined here: name its module with --import")


def backward(
    forward: Callable[..., Any], given: list[Any], wanted: list[int], gradient: Any
) -> dict[int, Any]:
    """The gradients of the arguments at the `wanted` positions, from that of the first result."""

    def first_result(*tracked: Any) -> Any:
        changed = dict(zip(wanted, tracked, strict=True))
        result = forward(*(changed.get(i, value) for i, value in enumerate(given)))
        return result[0] if isinstance(result, tuple) else result

    take = ms.ops.GradOperation(get_all=True, sens_param=True)(first_result)
    return dict(zip(wanted, take(*(given[i] for i in wanted), gradient), strict=True))


@contextlib.contextmanager
def watched_random_state(is_users: bool) -> Iterator[Callable[[], bool]]:
    """Yields what says whether a user's function has drawn numbers, and puts the state back."""
    if not is_users:
        yield bool
        return
    before = random.getstate(), np.random.get_state()

    def has_drawn() -> bool:
        private.wait()
        return pickle.dumps((random.getstate(), np.random.get_state())) != pickle.dumps(before)

    try:
        yield has_drawn
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def type_of(name: str) -> Any:
    dtype = vars(ms.dtype).get("bool_" if name == "bool" else name)
    if not isinstance(dtype, ms.dtype.Type):
        raise CannotRunError(f"it takes an argument that is not recorded ({name})")
    return dtype


def type_number(name: str) -> int:
    return int(native.typing.type_to_type_id(type_of(name)))


def as_tensor(array: Array, strides: tuple[int, ...] | None) -> Any:
    """A copy, on the process's device."""
    dtype = ms.bfloat16 if array.dtype.name == "bfloat16" else None
    array = array.astype(np.float32) if dtype else array
    if strides is None or not array.size:
        return ms.Tensor(array.copy(), dtype)
    indices: tuple[Array, ...] = np.indices(array.shape, sparse=True)
    places = sum(index * stride for index, stride in zip(indices, strides, strict=True))
    memory = np.zeros(max(np.max(places) + 1, array.size), array.dtype)
    memory[places] = array
    view = [ms.Tensor(memory, dtype), array.shape, tuple(strides), 0]
    return native.pyboost_as_strided(ms.ops.Primitive("AsStrided"), view)


def as_array(tensor: Any) -> Array:
    """A copy. Reading it also raises what its kernel did, which would come with a later call."""
    return np.array(host_array(tensor), order="C")
