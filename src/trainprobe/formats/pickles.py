"""Reads pickles as plain records. Nothing is imported, and no code in them is run."""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NamedTuple

from msgspec import Struct

from trainprobe.formats.guards import MAX_AXES, MAX_NAME
from trainprobe.formats.text import encodable

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
}  # fmt: skip
_TYPE_NAMES = ("float", "bfloat", "uint", "int", "bool", "complex")
_MAX_DEPTH = 200  # of tuples, whose hash overflows the interpreter's stack
_FREE_REPEATS = 1 << 20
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


class _Storage(Struct):
    key: str
    dtype: str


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


def type_name(dtype: Any) -> str:
    """Of what a pickle has in a type's place."""
    name = dtype if isinstance(dtype, str) else dtype.origin
    if not isinstance(name, str):
        raise ValueError("a tensor's dtype is damaged")
    return encodable(name[:MAX_NAME])


def _size(numbers: Any) -> tuple[int, ...]:
    size = tuple(numbers)
    if len(size) > MAX_AXES or not all(type(n) is int and 0 <= n < 1 << 63 for n in size):
        raise ValueError("a tensor's shape is damaged")
    return size


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> PickledTensor:
    """What follows is requires_grad, hooks, the type for untyped storages, and lazy flags."""
    dtype = next((type_name(each) for each in rest[2:] if isinstance(each, str)), storage.dtype)
    flags = next((each for each in rest[2:] if isinstance(each, dict)), {})
    (offset,), shape, strides = map(_size, ([offset], shape, strides))
    if not isinstance(storage, _Storage) or len(shape) != len(strides):
        raise ValueError("a tensor's description is damaged")
    return PickledTensor(storage.key, dtype, offset, shape, strides, flags)


def _measuring_tuples(load: Callable[[Any], None]) -> Callable[["_Describer"], None]:
    def measuring(self: "_Describer") -> None:
        load(self)
        made, items, depth = self.stack[-1], 0, 0
        for item in made:
            inner = self.tuples.get(id(item), (0, 0)) if type(item) is tuple else (0, 0)
            items, depth = items + 1 + inner[0], max(depth, inner[1])
        if depth >= _MAX_DEPTH:
            raise ValueError(f"it has over {_MAX_DEPTH} levels of tuples")
        self.tuples[id(made)] = items, depth + 1

    return measuring


def _counting_repeats(load: Callable[[Any], None]) -> Callable[["_Describer"], None]:
    """Two bytes repeat an object of any size, and each use may copy or hash all of it."""

    def counting(self: "_Describer") -> None:
        load(self)
        again = self.stack[-1]
        if isinstance(again, tuple | list | dict | set | frozenset | bytes | bytearray):
            self.spend(max(len(again), self.tuples.get(id(again), (0, 0))[0]))
        elif isinstance(again, str) and len(again) > MAX_NAME:
            self.spend(len(again))

    return counting


def _load_bytearray(self: "_Describer") -> None:
    """The standard way fills the declared length before it reads."""
    self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))


def _instructions() -> dict[int, Callable[[Any], None]]:
    table: dict[int, Any] = dict(pickle._Unpickler.dispatch)
    for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        table[code] = _measuring_tuples(table[code])
    for code in pickle.GET + pickle.BINGET + pickle.LONG_BINGET + pickle.DUP:
        table[code] = _counting_repeats(table[code])
    for code in pickle.EXT1 + pickle.EXT2 + pickle.EXT4:  # their cache has real classes
        del table[code]
    return table | {pickle.BYTEARRAY8[0]: _load_bytearray}


# The Python unpickler: the C one allocates gigabytes for one damaged index into its memo.
class _Describer(pickle._Unpickler):
    dispatch: ClassVar = _instructions()
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes], keep_others: bool) -> None:
        super().__init__(file, encoding="latin-1")
        self._file, self._keep_others, self._spent = file, keep_others, 0
        self._classes: dict[str, type] = {}
        self.storages: dict[str, str] = {}
        self.tuples: dict[int, tuple[int, int]] = {}  # by identity: items at all levels, and depth

    def spend(self, items: int) -> None:
        self._spent += items
        if self._spent > _FREE_REPEATS and self._spent > _FREE_REPEATS + 16 * self._file.tell():
            raise ValueError("it repeats its entries beyond all measure")

    def find_class(self, module: str, name: str) -> Any:
        """Functions are made anew, since a pickle can set attributes on what it is given."""
        if len(origin := encodable(f"{module}.{name}")) > MAX_NAME:
            raise ValueError("the name of a class in it is damaged")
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
                return lambda numbers: _size(numbers)
            if name.removesuffix("Storage") in _STORAGES:
                return _STORAGES[name.removesuffix("Storage")]
            if name in ("Tensor", "Parameter") or (
                module == "torch" and name.startswith(_TYPE_NAMES)
            ):
                return name
        if self._keep_others:
            if origin not in self._classes:
                self.spend(1024)  # a class is large
                self._classes[origin] = type("Inert", (Inert,), {"origin": origin})
            return self._classes[origin]
        raise RefusedError(f"it holds {origin}, which only running code can load")

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the old format keeps a class's source text this way
            return pid[1]
        if not isinstance(pid[2], str | int):
            raise ValueError("the name of a storage in it is damaged")
        storage = _Storage(str(pid[2]), type_name(pid[1]))
        self.storages[storage.key] = storage.dtype
        return storage


def describe(
    file: IO[bytes], keep_others: bool = True, storages: dict[str, str] | None = None
) -> Any:
    """Reads one pickle, and notes the type of each storage in it. Raises one of `DAMAGE`."""
    describer = _Describer(file, keep_others)
    found = describer.load()
    if storages is not None:
        storages.update(describer.storages)
    return found
