"""Lets an analysis look at each step as it ends, and decide what of it is stored."""

import zlib
from collections import deque
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

from msgspec import msgpack
from numpy.typing import NDArray

from trainprobe.schema.records import Kind, Note, Signature, StepPart, Tables, decoded
from trainprobe.schema.run import Step, nothing_saved
from trainprobe.store.assembly import assemble, extend_tables
from trainprobe.store.frames import DamageError
from trainprobe.store.soundness import Limits

HELD_BYTES = 2 << 30  # of tensors that wait in memory for the step's verdict
_BLOCK, _PACKED = 1024, Signature(Kind.OPERATOR, "")


@dataclass(frozen=True)
class Decision:
    store: bool = True  # False: keep the step only while it is in the window
    tensors: frozenset[int] = frozenset()  # held values that are worth saving
    save_next: str = ""  # a pattern to save in the next step, for tensors that were not held
    done: bool = False  # nothing more is to be recorded
    interrupt: BaseException | None = None  # raised in the training, which asked for that


class Supervisor(Protocol):
    window: int  # steps kept in memory unless asked for; 0 stores every step as it runs
    only_nonfinite: bool  # no finite result is notable

    def is_notable(self, step: int, result: bytes, inputs: list[bytes]) -> bool:
        """Whether to hold a call's tensors, by their fingerprints. Empty: still on a device."""

    def skim(self, step: int, parts: list[StepPart]) -> Decision | None:
        """Decides without a `review`, which takes longer than a small step. None if it cannot."""

    def review(self, step: Step, held: frozenset[int]) -> Decision: ...

    def finish(self, problem: str) -> list[Note]: ...


class Supervision:
    """A supervisor's copy of the open step, and the steps and tensors that wait for it."""

    def __init__(self, supervisor: Supervisor, rank: int) -> None:
        self.supervisor, self._rank = supervisor, rank
        self.tables = Tables()
        self.parts: list[StepPart] = []
        self.window: deque[tuple[int, list[StepPart]]] = deque(maxlen=supervisor.window)
        self.held: dict[int, NDArray[Any]] = {}
        self.room = HELD_BYTES
        self._limits = Limits(self.tables)
        # An optimizer's scalars make new signatures in every step. Old ones wait here, in blocks.
        self._packed: list[bytes] = []

    def add_tables(self, tables: Tables) -> None:
        extend_tables(self.tables, tables)
        signatures = self.tables.signatures
        while len(signatures) >= (start := len(self._packed) * _BLOCK) + 2 * _BLOCK:
            self._limits.update()
            self._packed.append(zlib.compress(msgpack.encode(signatures[start : start + _BLOCK])))
            signatures[start : start + _BLOCK] = [_PACKED] * _BLOCK

    def _unpack(self, parts: list[StepPart]) -> None:
        signatures = self.tables.signatures
        used = {call.signature for part in parts for call in part.calls}
        missing = sorted(index for index in used if signatures[index] is _PACKED)
        for number, indices in groupby(missing, lambda index: index // _BLOCK):
            block = msgpack.decode(zlib.decompress(self._packed[number]), type=list[Signature])
            for index in indices:
                signatures[index] = block[index % _BLOCK]

    def hold(self, value: int, array: NDArray[Any]) -> None:
        self.held[value] = array
        self.room -= array.nbytes

    def review(self, number: int) -> Decision:
        parts = list(map(decoded, self.parts))
        if decision := self.supervisor.skim(number, parts):
            return decision
        self._unpack(parts)
        step = Step(number, self._rank, self.tables, nothing_saved)
        if damage := assemble(step, parts, self._limits):
            raise DamageError(damage)
        step.tensors.clear()
        return self.supervisor.review(step, frozenset(self.held))

    def next_step(self) -> None:
        self.parts, self.held, self.room = [], {}, HELD_BYTES
