"""Reads pickles as plain records. Nothing is imported, and no code in them is run."""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
}  # fmt: skip
_TYPE_NAMES = ("float", "bfloat", "uint", "int", "bool", "complex")
# All that a damaged pickle, or a wrong value in a whole one, can raise.
DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, EOFError, ArithmeticError),
    *(AssertionError, RuntimeError, MemoryError, struct.error, pickle.UnpicklingError),
)


class RefusedError(pickle.UnpicklingError):
    """The pickle is whole, but holds more than tensors."""


class PickledTensor(NamedTuple):
    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: dict[str, bool]


class Inert:
    """Stands for an object of any other class, and keeps what that would have been given."""

    origin = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.entries, self.state = arguments, keywords, None
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.entries[len(self.entries)] = item

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> PickledTensor:
    """What follows is requires_grad, hooks, the type for untyped storages, and lazy flags."""
    dtype = next((each for each in rest[2:] if isinstance(each, str)), storage[1])
    flags = next((each for each in rest[2:] if isinstance(each, dict)), {})
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is damaged")
    dtype = dtype if isinstance(dtype, str) else dtype.origin
    return PickledTensor(str(storage[2]), dtype, offset, tuple(shape), tuple(strides), flags)


# The Python unpickler: the C one allocates gigabytes for one damaged index into its memo.
class _Describer(pickle._Unpickler):
    def __init__(self, file: IO[bytes], keep_others: bool) -> None:
        super().__init__(file, encoding="latin-1")
        self._keep_others = keep_others
        self.storages: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "torch":
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
                return lambda *arguments: _tensor(*arguments)
            if name.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from_cpu_tensor")):
                return lambda tensor, *_: tensor
            if name == "_rebuild_from_type_v2":
                return lambda rebuild, _, arguments, state: rebuild(*arguments)
            if name == "Size":
                return lambda numbers: tuple(numbers)
            if name.removesuffix("Storage") in _STORAGES:
                return _STORAGES[name.removesuffix("Storage")]
            if name in ("Tensor", "Parameter") or (
                module == "torch" and name.startswith(_TYPE_NAMES)
            ):
                return name
        if self._keep_others:
            return type("Inert", (Inert,), {"origin": f"{module}.{name}"})
        raise RefusedError(f"it holds {module}.{name}, which only running code can load")

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the old format keeps a class's source text this way
            return pid[1]
        self.storages[str(pid[2])] = pid[1]
        return tuple(pid)


def describe(
    file: IO[bytes], keep_others: bool = True, storages: dict[str, str] | None = None
) -> Any:
    """Reads one pickle, and notes the type of each storage in it. Raises one of `DAMAGE`."""
    describer = _Describer(file, keep_others)
    found = describer.load()
    if storages is not None:
        storages.update(describer.storages)
    return found
