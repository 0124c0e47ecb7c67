"""Describes arguments and results as dump.json does."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainprobe.compat import summaries
from trainprobe.compat.config import Config, Slice
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.store.redaction.scalars import redact_key

_MAX_DEPTH = 32
Described = dict[str, Any]


@dataclass(slots=True)
class Entry:
    name: str
    saves: Callable[[str, Described], bool] | None  # whether to keep an item's tensor
    fields: Any = field(default_factory=dict)
    tensors: list[tuple[str, Described, Any]] = field(default_factory=list)


class BaseValues(ABC):
    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._config, self._warn = config, warn
        self.request_rows: Slice | None = None

    @property
    def waiting(self) -> int:
        """How many tensors' statistics are still on a device."""
        return 0

    def settle(self) -> None:  # noqa: B027
        """Fetch those."""

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def _tensor(self, given: Any, item: str, entry: Entry) -> Described: ...

    @abstractmethod
    def _own(self, value: Any, item: str, entry: Entry) -> Described | None:
        """Describes the framework's other objects."""

    def describe(self, value: Any, item: str, entry: Entry, inside: tuple[int, ...] = ()) -> Any:
        """`item` names the value, as result rows and tensor files do."""
        if value is None:
            return None
        if self.is_tensor(value):
            return self._tensor(value, item, entry)
        if (described := self._own(value, item, entry)) is not None:
            return described
        if (described := self._plain(value)) is not None:
            return described
        if id(value) in inside or len(inside) > _MAX_DEPTH:
            return {}
        inside += (id(value),)
        if isinstance(value, list | tuple):
            return [self.describe(x, f"{item}.{n}", entry, inside) for n, x in enumerate(value)]
        if isinstance(value, np.ndarray):
            return _array(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            named = ((redact_key(str(key)), x) for key, x in value.items())  # they name files too
            return {key: self.describe(x, f"{item}.{key}", entry, inside) for key, x in named}
        return None

    def keywords(self, kwargs: Mapping[str, Any], item: str, entry: Entry) -> Described:
        return {name: self.describe(x, f"{item}.{name}", entry) for name, x in kwargs.items()}

    def _cuts(self, shape: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
        """The dimension, start and length of each part that `slice` and `request_id` keep."""
        lengths = list(shape)
        for cut in (*self._config.slices, *filter(None, [self.request_rows])):
            if -len(shape) <= cut.dim < len(shape) and cut.size in (None, lengths[cut.dim]):
                begin, end, _ = slice(cut.begin, cut.end).indices(lengths[cut.dim])
                lengths[cut.dim] = max(end - begin, 0)
                yield cut.dim, begin, lengths[cut.dim]

    def _fill(self, described: Described, dtype: str, fingerprint: bytes) -> None:
        config, shape = self._config, tuple(described["shape"])
        described.update(
            summaries.statistics(fingerprint, dtype, shape, config.precision, config.version)
        )

    def _plain(self, value: Any) -> Described | None:
        if isinstance(value, np.generic):
            is_number = value.dtype.kind in "biuf" and value.itemsize <= 8
            return {
                "type": type(value).__name__,
                "value": value.item() if is_number else str(value),
            }
        for kind in bool, int, float, str:
            if isinstance(value, kind):
                return {"type": kind.__name__, "value": value}
        if isinstance(value, slice):
            ends = value.start, value.stop, value.step
            return {"type": "slice", "value": [self._bound(x) for x in ends]}
        return {"type": "ellipsis", "value": "..."} if value is ... else None

    def _bound(self, value: Any) -> int | None:
        return int(value) if isinstance(value, int | np.integer) else None


def _array(array: np.ndarray[Any, Any]) -> Described:
    described = {"type": "numpy.ndarray", "dtype": array.dtype.name, "shape": list(array.shape)}
    fingerprint = b""
    if array.dtype.kind in "biuf":
        fingerprint = fingerprint_array(np.array(array, np.float64, order="C"))
    return {**described, **summaries.statistics(fingerprint, "float64", array.shape, "high", 8)}
