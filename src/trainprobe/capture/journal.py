"""Numbers a process's records and hands them to the store in batches."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

from trainprobe.capture.signals import is_from_handler
from trainprobe.capture.step_records import StepRecords
from trainprobe.capture.supervision import Decision, Supervision
from trainprobe.schema.errors import warn
from trainprobe.schema.records import (
    NONE,
    Call,
    Check,
    Group,
    Module,
    Note,
    Rows,
    RunEnd,
    SavedTensor,
    Share,
    Signature,
    Spec,
    StackFrame,
    StepEnd,
    StepPart,
    Tables,
    Tokens,
    Transfer,
    Update,
)
from trainprobe.store.frames import FrameType
from trainprobe.store.tensors import FILE_BYTES, TensorWriter
from trainprobe.store.writer import ProcessWriter

MENTION, FINGERPRINT, SAVE = range(3)  # how much of a value is kept
FLUSH_SECONDS = 0.25  # what a killed process loses, at most
BATCH_CALLS = 2000  # keeps the recorder's memory flat however long a step is
_NO_TABLES, _NO_PART = Tables(), StepPart()
_CACHE_ENTRIES = 20_000  # scalars such as a learning rate make new signatures for ever


class Journal:
    """Callers hold `lock`: a timer thread writes what a hung or slow step has left."""

    def __init__(
        self,
        writer: ProcessWriter,
        tensor_budget: int,
        on_error: Callable[[Exception], None],
        supervision: Supervision | None,
        records: StepRecords,
    ) -> None:
        self.step, self.records, self.lock = 0, records, records.lock
        self.add_value, self.add_fingerprint = records.add_value, records.add_fingerprint
        self.supervision, self.batch_calls = supervision, BATCH_CALLS
        self.signatures: dict[Hashable, int] = {}
        self._writer, self._on_error = writer, on_error
        self._tensors = TensorWriter(writer.path, tensor_budget, writer.space)
        self._unwritten: list[SavedTensor] = []
        self._tables, self._part = Tables(), StepPart()
        self._table_sizes = dict.fromkeys(Tables.__struct_fields__, 0)
        self._groups: dict[Group, int] = {}
        self._noted: set[str] = set()
        self._over_budget = False
        self._closed = threading.Event()
        self._timer = threading.Thread(target=self._keep_flushing, name="trainprobe", daemon=True)
        self._timer.start()

    @property
    def call_count(self) -> int:
        return self.records.call_count

    def begin(self, step: int) -> None:
        self.step = self.records.step = step

    def add_place(self, place: StackFrame) -> int:
        return self._add_to_table("places", place)

    def add_module(self, module: Module) -> int:
        return self._add_to_table("modules", module)

    def add_spec(self, spec: Spec) -> int:
        return self._add_to_table("specs", spec)

    def add_group(self, group: Group) -> int:
        if group not in self._groups:
            self._groups[group] = self._add_to_table("groups", group)
        return self._groups[group]

    def add_signature(self, key: Hashable, signature: Signature) -> int:
        if len(self.signatures) >= _CACHE_ENTRIES:
            self.signatures.clear()
        index = self.signatures[key] = self._add_to_table("signatures", signature)
        return index

    def add_call(self, call: Call) -> int:
        index = self.records.add_call(call)
        if (index + 1) % self.batch_calls == 0:
            self.flush()
        return index

    def add_check(self, check: Check) -> None:
        self._part.checks.append(check)

    def add_transfer(self, transfer: Transfer) -> None:
        self._part.transfers.append(transfer)

    def add_share(self, share: Share) -> None:
        self._part.shares.append(share)

    def add_replicas(self, call: int, group: int) -> None:
        self._part.replicas.append((call, group))

    def add_updates(self, updates: list[Update]) -> None:
        self._part.updates += updates

    def add_rows(self, tokens: list[Tokens], rows: list[Rows]) -> None:
        self._part.tokens += tokens
        self._part.rows += rows

    def add_for_lockstep(self, name: str, value: int) -> None:
        self._part.lockstep.append((name, value))

    def has_room(self, size: int) -> bool:
        """Asked before a tensor is copied. Warns the first time that the answer is no."""
        if size > self._tensors.room:
            self._report_budget()
        return size <= self._tensors.room

    def add_tensor(self, value: int, array: NDArray[Any]) -> None:
        saved = self._tensors.add(value, array)
        if saved is None:
            self._report_budget()
            return
        self._unwritten.append(saved)
        if self._tensors.waiting_bytes >= FILE_BYTES:
            self._write_tensors()

    def note(self, topic: str, text: str, call: int = NONE) -> None:
        """Each text is kept once a step."""
        if text not in self._noted and len(self._noted) < 100:
            self._noted.add(text)
            self._part.notes.append(Note(topic, text, call))

    def flush(self) -> None:
        try:
            self._flush()
        except BaseException as error:
            if not isinstance(error, Exception) or is_from_handler(error):
                self._on_error(InterruptedError())  # records are lost, and later ones would not fit
            raise

    def _flush(self) -> None:
        tables, part, supervision = self._tables, self._part, self.supervision
        if tables != _NO_TABLES:
            self._tables = Tables()
            self._writer.append(FrameType.TABLES, tables)
            if supervision:
                supervision.add_tables(tables)
        self.records.move_into(part)
        if part != _NO_PART:
            self._part = StepPart()
            if supervision:
                supervision.parts.append(part)
            if not (supervision and supervision.window.maxlen):
                self._writer.append(FrameType.STEP, part, self.step)

    def end_step(self, end: StepEnd | None, is_requested: bool) -> Decision:
        """Without `end`, the step is stored as cut short."""
        self._write_tensors()
        self._part.end = end
        self.flush()
        decision = self._consult(self.supervision, end) if self.supervision else Decision()
        if is_requested:
            self.store_window()
        self.records.count_from_zero()
        self._noted.clear()
        return decision

    def store_window(self) -> None:
        while self.supervision and self.supervision.window:
            number, parts = self.supervision.window.popleft()
            for part in parts:
                self._writer.append(FrameType.STEP, part, number)

    def _consult(self, supervision: Supervision, end: StepEnd | None) -> Decision:
        decision = supervision.review(self.step)
        for value in sorted(decision.tensors):
            self.add_tensor(value, supervision.held[value])
        if self._unwritten:
            self._write_tensors()
            self._part.end = end
            self.flush()
        if decision.store:
            self.store_window()  # the steps that led up to it
        supervision.window.append((self.step, supervision.parts))
        if decision.store:
            self.store_window()
        supervision.next_step()
        return decision

    def close(self, end: RunEnd) -> None:
        self._closed.set()
        try:
            self._writer.append(FrameType.END, end)
        finally:
            self._writer.close()

    def join(self) -> None:
        """Wait for the timer thread, without holding `lock`."""
        self._closed.set()
        self._timer.join()

    def _add_to_table(self, name: str, record: object) -> int:
        getattr(self._tables, name).append(record)
        self._table_sizes[name] += 1
        return self._table_sizes[name] - 1

    def _write_tensors(self) -> None:
        # A tensor is listed only once its file exists, so no run refers to a missing one.
        self._tensors.flush()
        self._part.tensors += self._unwritten
        self._unwritten = []

    def _report_budget(self) -> None:
        self.note("budget", "some tensors were not saved: the tensor budget is used up")
        if not self._over_budget:
            self._over_budget = True
            warn(
                f"the tensor budget is used up in step {self.step}. Fingerprints are still "
                "recorded. Raise tensor_budget, or save fewer tensors with a pattern."
            )

    def _keep_flushing(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            with self.lock:
                try:
                    if not self._closed.is_set():
                        self.flush()
                except Exception as error:
                    self._on_error(error)
