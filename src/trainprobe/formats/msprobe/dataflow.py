"""Recovers a dump's dataflow: a call reads the latest tensor that is described in the same way."""

from trainprobe.formats.msprobe.tables import DumpTables
from trainprobe.formats.msprobe.tensors import Tensor
from trainprobe.schema.records import NONE, Origin, SavedTensor, Value
from trainprobe.schema.run import Step

# What `x[i] = y` has written shows when x is next read, which is seldom later than this.
_WRITE_REACH = 16


class Dataflow:
    def __init__(self, step: Step, tables: DumpTables) -> None:
        self._step, self._tables = step, tables
        self._by_contents: dict[object, int] = {}
        self._by_statistics: dict[object, int] = {}
        self._unseen_writes: dict[int, int] = {}  # by spec
        self.last_unknown = NONE

    def read(self, tensor: Tensor, origin: Origin) -> int:
        """`origin` is for a tensor that no call is known to have made."""
        values, spec = self._step.values, tensor.spec
        if spec == NONE:
            spec = self._tables.spec(tensor)
        known = self._by_contents.get(tensor.contents, NONE)
        if known != NONE and values[known].spec == spec:
            return known
        source = known if known != NONE else self._by_statistics.get(tensor.statistics, NONE)
        if source != NONE:
            if values[source].origin == Origin.UNINITIALISED:
                return self.add(tensor, Origin.UNINITIALISED)
            return self.add(tensor, Origin.REREAD, (source,))
        written = self._unseen_writes.pop(spec, NONE)
        if written != NONE and len(values) - written < _WRITE_REACH:
            values[written].fingerprint = tensor.fingerprint
            return self._remember(tensor, written)
        self.last_unknown = self.add(tensor, origin)
        return self.last_unknown

    def add(self, tensor: Tensor, origin: Origin, sources: tuple[int, ...] = ()) -> int:
        values = self._step.values
        values.append(Value(self._tables.spec(tensor), tensor.fingerprint, NONE, origin, sources))
        return self._remember(tensor, len(values) - 1)

    def add_unseen_write(self, target: Tensor) -> int:
        spec, values = self._tables.spec(target), self._step.values
        values.append(Value(spec))
        self._unseen_writes[spec] = len(values) - 1
        return len(values) - 1

    def _remember(self, tensor: Tensor, value: int) -> int:
        if tensor.contents is not None:
            self._by_contents[tensor.contents] = value
        if tensor.statistics is not None:
            self._by_statistics[tensor.statistics] = value
        if tensor.file is not None:
            self._step.tensors[value] = SavedTensor(value, 0, tensor.file.name, tensor.dtype)
        return value
