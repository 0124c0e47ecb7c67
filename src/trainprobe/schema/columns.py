"""A step's calls and values as arrays: a sixth of the memory of records, and fit for NumPy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.records import NONE, Call, Origin, Phase, Value

Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
T = TypeVar("T")

_PHASES, _ORIGINS = tuple(Phase), tuple(Origin)
_PADDING = bytes(512)  # lets the last fingerprint be read as a row of any fingerprint's width
_RECENT = 4096  # records that a `Lazy` keeps, since analyses look at each several times in a row


class Ragged(NamedTuple):
    """A list of numbers for each record."""

    starts: Ints  # one more than there are records
    items: Ints

    @classmethod
    def of(cls, lengths: Ints, items: Ints) -> "Ragged":
        starts = np.zeros(len(lengths) + 1, np.int32)
        np.cumsum(lengths, out=starts[1:])
        return cls(starts, items)

    def lengths(self) -> Ints:
        return self.starts[1:] - self.starts[:-1]

    def owners(self) -> Ints:
        """For each item, its record."""
        return np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), self.lengths())

    def reduce(self, function: np.ufunc, of_items: NDArray[Any], empty: Any) -> NDArray[Any]:
        """For each record, such as the largest of its items. `empty` where it has none."""
        found, is_filled = np.full(len(self.starts) - 1, empty, of_items.dtype), self.lengths() > 0
        if len(of_items):
            found[is_filled] = function.reduceat(of_items, self.starts[:-1][is_filled])
        return found


@dataclass(frozen=True)
class Columns:
    # The fields of Call.
    signature: Ints
    phase: Ints
    module: Ints
    scope: Ints
    place: Ints
    forward: Ints
    flags: Ints
    inputs: Ragged
    outputs: Ragged
    # The fields of Value. A fingerprint is a range of `fingerprints`.
    spec: Ints
    same: Ints
    origin: Ints
    prior: Ints
    sources: Ragged
    fingerprint_start: Ints
    fingerprint_length: Ints
    fingerprints: bytes | bytearray

    def fingerprint_rows(self, values: Ints | Mask | slice, width: int) -> NDArray[np.uint8]:
        """The first `width` bytes of the fingerprints of `values`. Past one's end lies garbage."""
        shape = len(self.fingerprints) - width + 1, width
        windows = np.ndarray(shape, np.uint8, self.fingerprints, strides=(1, 1))
        return windows[self.fingerprint_start[values]]

    def producers(self) -> Ints:
        """For each value, the call that computed it, or NONE."""
        calls, values = self.outputs.owners(), self.outputs.items
        # A view may hand back a value that exists already.
        is_new = values > self.inputs.reduce(np.maximum, self.inputs.items, NONE)[calls]
        producers = np.full(len(self.spec), len(self.signature), np.int32)
        np.minimum.at(producers, values[is_new], calls[is_new])
        producers[producers == len(self.signature)] = NONE
        return producers

    def calls(self) -> "Lazy[Call]":
        signature, phase, module, scope, place, forward, flags = (
            getattr(self, name).data for name in _CALL_FIELDS
        )
        inputs, outputs = _reader(self.inputs), _reader(self.outputs)
        return Lazy(
            len(signature),
            lambda i: Call(
                signature[i], _PHASES[phase[i]], module[i], scope[i], place[i], inputs(i),
                outputs(i), forward[i], flags[i],
            ),
        )  # fmt: skip

    def values(self) -> "Lazy[Value]":
        spec, same, origin, prior = (getattr(self, name).data for name in _VALUE_FIELDS)
        sources, fingerprint = _reader(self.sources), self.fingerprint_reader()
        return Lazy(
            len(spec),
            lambda i: Value(
                spec[i], fingerprint(i), same[i], _ORIGINS[origin[i]], sources(i), prior[i]
            ),
        )

    def fingerprint_reader(self, most: int = 1 << 30) -> Callable[[int], bytes]:
        """Gives the first `most` bytes of a value's fingerprint."""
        starts, lengths = self.fingerprint_start.data, self.fingerprint_length.data
        stored = memoryview(self.fingerprints)
        return lambda i: bytes(stored[starts[i] : starts[i] + min(lengths[i], most)])


_CALL_FIELDS = "signature", "phase", "module", "scope", "place", "forward", "flags"
_VALUE_FIELDS = "spec", "same", "origin", "prior"


def columns_of(calls: Sequence[Call], values: Sequence[Value]) -> Columns:
    """Raises OverflowError for a number that no index can be."""

    def column(records: Sequence[Any], name: str) -> Ints:
        return np.fromiter(map(attrgetter(name), records), np.int64, len(records))

    def ragged(records: Sequence[Any], name: str) -> Ragged:
        lists = list(map(attrgetter(name), records))
        lengths = np.fromiter(map(len, lists), np.int32, len(lists))
        return Ragged.of(lengths, _as_int32(np.fromiter(chain.from_iterable(lists), np.int64)))

    prints = [value.fingerprint for value in values]
    lengths = np.fromiter(map(len, prints), np.int32, len(prints))
    found: dict[str, Any] = {name: _as_int32(column(calls, name)) for name in _CALL_FIELDS}
    found |= {name: _as_int32(column(values, name)) for name in _VALUE_FIELDS}
    return Columns(
        **found,
        inputs=ragged(calls, "inputs"),
        outputs=ragged(calls, "outputs"),
        sources=ragged(values, "sources"),
        fingerprint_start=np.cumsum(lengths, dtype=np.int64) - lengths,
        fingerprint_length=lengths,
        fingerprints=b"".join([*prints, _PADDING]),
    )


class ColumnsBuilder:
    """Joins the parts of a step, without holding two copies of it."""

    def __init__(self) -> None:
        self.calls = self.values = 0
        self._stored = {field.name: bytearray() for field in fields(Columns)}
        self._lengths = {name: bytearray() for name in ("inputs", "outputs", "sources")}
        self._late: list[tuple[int, int, int]] = []

    def add(self, part: Columns, late_fingerprints: Sequence[tuple[int, bytes]]) -> None:
        stored, prints = self._stored, self._stored["fingerprints"]
        for name in (*_CALL_FIELDS, *_VALUE_FIELDS, "fingerprint_length"):
            stored[name] += getattr(part, name).data
        for name, lengths in self._lengths.items():
            stored[name] += getattr(part, name).items.data
            lengths += getattr(part, name).lengths().data
        stored["fingerprint_start"] += (part.fingerprint_start + len(prints)).data
        prints += part.fingerprints
        for value, fingerprint in late_fingerprints:
            self._late.append((value, len(prints), len(fingerprint)))
            prints += fingerprint
        self.calls += len(part.signature)
        self.values += len(part.spec)

    def finish(self, compact: bool) -> Columns:
        """Each whole view gets the fingerprint of the value that it repeats. `compact` gives the
        columns the smallest dtypes that hold them."""
        stored = self._stored
        found: dict[str, Any] = {"fingerprints": stored.pop("fingerprints")}
        found["fingerprints"] += _PADDING
        for name in (*_CALL_FIELDS, *_VALUE_FIELDS):
            column = np.frombuffer(stored.pop(name), np.int32)
            found[name] = _in_smallest_dtype(column) if compact else column
        for name in list(self._lengths):
            lengths = np.frombuffer(self._lengths.pop(name), np.int32)
            found[name] = Ragged.of(lengths, np.frombuffer(stored.pop(name), np.int32))
        starts = np.frombuffer(stored.pop("fingerprint_start"), np.int64)
        lengths = np.frombuffer(stored.pop("fingerprint_length"), np.int32)
        for value, start, length in self._late:
            starts[value], lengths[value] = start, length
        views = np.flatnonzero(found["same"] != NONE)
        holders = np.arange(self.values, dtype=np.int32)
        holders[views] = found["same"][views]
        while not np.array_equal(further := holders[holders[views]], holders[views]):
            holders[views] = further
        for name, each in ("fingerprint_start", starts), ("fingerprint_length", lengths):
            each[views] = each[holders[views]]
            found[name] = _in_smallest_dtype(each) if compact else each
        return Columns(**found)


class Lazy(Sequence[T]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, length: int, make: Callable[[int], T]) -> None:
        self._range, self._make, self._recent = range(length), make, lru_cache(_RECENT)(make)

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator[T]:
        return map(self._make, self._range)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if type(index) is int and index >= 0:
            return self._recent(index)
        chosen = self._range[index]
        return self._recent(chosen) if isinstance(chosen, int) else list(map(self._make, chosen))


def _reader(ragged: Ragged) -> Callable[[int], tuple[int, ...]]:
    starts, items = ragged.starts.data, ragged.items.data
    return lambda i: tuple(items[starts[i] : starts[i + 1]])


def _as_int32(numbers: Ints) -> Ints:
    narrow = numbers.astype(np.int32)
    if not (narrow == numbers).all():
        raise OverflowError("an index is too large")
    return narrow


def _in_smallest_dtype(numbers: Ints) -> Ints:
    largest = max(int(numbers.max(initial=0)), -int(numbers.min(initial=0)))
    return numbers.astype(np.min_scalar_type(-1 - largest), copy=False)
