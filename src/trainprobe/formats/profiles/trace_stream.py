"""Streams the events of a Chrome trace, a megabyte at a time."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from trainprobe.formats.guards import MAX_EXPANSION, expands_too_far
from trainprobe.formats.text import may_go_on
from trainprobe.numerics.intervals import Times
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import opened

MAX_EVENT = 16 << 20  # also for all that stands before the first
MERGED_KEY = "mergedByTrainprobe"
_CHUNK, _WINDOW = 1 << 20, 1 << 11
_START = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[(?=\s*[{\]])|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(rb"\}\s*,\s*(?=\{)")
_PHASE = re.compile(rb'"ph"\s*:')
_SEPARATOR, _NEXT = re.compile(r"[\s,]*"), re.compile(r"\}\s*,\s*(?=\{)")
_EXACT_BELOW = 2.0**43  # microseconds whose thousandths a float still holds
_LATEST = 2**62 // 1000
_NO_TIME = -(2**42)
_raw_decode = json.JSONDecoder(
    strict=False, parse_float=str, parse_constant=lambda _: None
).raw_decode

Number = TypeVar("Number")


class Event(msgspec.Struct, Generic[Number], gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Number = _NO_TIME  # type: ignore[assignment]
    dur: Number = 0  # type: ignore[assignment]
    id: int | str = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


_QUICK, _EXACT = (msgspec.json.Decoder(list[Event[kind]]).decode for kind in (float, Decimal))  # type: ignore[valid-type]
Batch = tuple[list[Event[Any]], Times, Times]  # with their starts and ends


class TraceStream:
    def __init__(self, path: Path) -> None:
        self.path, self.warnings = path, list[str]()
        self._outside = b""  # the text before and after the events
        self._is_exact = self._has_ended = self._has_failed = False
        self._skipped = self._expanded = 0

    def is_trace(self) -> bool:
        with self._opened():
            start = self._begin()
        if MERGED_KEY.encode() in self._outside:  # it mixes ranks, so it is no capture
            return False
        return start is not None and (b"traceEvents" in self._outside or b'"ph"' in start[:65536])

    def key(self, name: str) -> Any:
        """A top-level value, once the events have been read."""
        match = re.search(rf'"{name}"\s*:\s*', text := self._outside.decode(errors="replace"))
        try:
            return _raw_decode(text, match.end())[0] if match else None
        except (ValueError, RecursionError):
            return None

    def __iter__(self) -> Iterator[Batch]:
        with self._opened():
            if (text := self._begin()) is None:
                raise TrainprobeError(
                    f"{self.path} is not a trace: it has no list of events. "
                    "Give a whole file that a profiler wrote."
                )
            more = b" "
            while more and not self._has_ended:
                more = self._read()
                decoded = self._quickly(text + more) if more else None
                batch, text = decoded or self._one_by_one(text + more, is_last=not more)
                yield self._with_times(batch)
                if len(text) > MAX_EVENT:
                    raise TrainprobeError(
                        f"{self.path} has an event of over {MAX_EVENT >> 20} MB. Is it a trace?"
                    )
            while len(text) < MAX_EVENT and (more := self._read()):
                text += more
            self._outside += text
        if not self._has_ended:
            self.warnings.append(f"{self.path.name} is cut short; its whole events were read")
        elif self._has_failed or _PHASE.search(text):  # a checksum, or a bracket amid the events
            self.warnings.append(f"{self.path.name} is damaged; events may be wrong or missing")
        if self._skipped:
            self.warnings.append(
                f"{self._skipped:,} damaged events of {self.path.name} were left out"
            )

    def _with_times(self, batch: Batch) -> Batch:
        """A span without a time must not stretch the capture back to 0."""
        events, starts, ends = batch
        lost = [n for n in np.flatnonzero(starts == 1000 * _NO_TIME) if events[n].ph == "X"]
        if not lost:
            return batch
        self._skipped += len(lost)
        kept = np.delete(np.arange(len(events)), lost)
        return [events[n] for n in kept], starts[kept], ends[kept]

    @contextmanager
    def _opened(self) -> Iterator[None]:
        with opened(self.path) as self._raw:
            is_packed, self._expanded = self._raw.read(2) == b"\x1f\x8b", 0
            self._raw.seek(0)
            self._file: Any = gzip.GzipFile(fileobj=self._raw) if is_packed else self._raw
            yield

    def _read(self) -> bytes:
        parts, size = [], 0
        try:
            while size < _CHUNK and not self._has_failed and (part := self._file.read1(_CHUNK)):
                parts.append(part)
                size += len(part)
        except (EOFError, OSError, zlib.error):
            self._has_failed = True
        self._expanded += size
        if expands_too_far(self._expanded, self._raw.tell()):
            raise TrainprobeError(
                f"{self.path} expands to over {MAX_EXPANSION} times its size. "
                "If it is a trace, unpack it first."
            )
        return b"".join(parts)

    def _begin(self) -> bytes | None:
        text = b""
        while len(text) < MAX_EVENT and (more := self._read()):
            text += more
            if text.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in b"[{":
                break
            if match := _START.search(text, max(len(text) - len(more) - 64, 0)):
                self._outside = text[: match.end()]
                return text[match.end() :]
        return None

    def _quickly(self, text: bytes) -> tuple[Batch, bytes] | None:
        """The last few places between two objects may lie inside an event, or after them all."""
        for cut in [*_BETWEEN.finditer(text, max(len(text) - 16384, 0))][:-4:-1]:
            try:
                whole = text[: cut.start() + 1].lstrip(b", \t\r\n")
                return self._decode(b"[%b]" % whole), text[cut.end() :]
            except (ValueError, ArithmeticError, RecursionError):
                continue
        return None

    def _decode(self, text: bytes) -> Batch:
        if not self._is_exact:
            try:
                events = _QUICK(text)
                times = np.array([[e.ts for e in events], [e.dur for e in events]], np.float64)
                whole = np.floor(times)
                if (np.abs(times) < _LATEST).all() and (times == whole)[times > _EXACT_BELOW].all():
                    thousandths = np.rint((times - whole) * 1000).astype(np.int64)
                    starts, lengths = whole.astype(np.int64) * 1000 + thousandths
                    return events, starts, starts + np.maximum(lengths, 0)
            except msgspec.ValidationError:
                pass
        events = _EXACT(text)
        if not all(abs(e.ts) < _LATEST > abs(e.dur) for e in events):
            raise ValueError("a time is out of range")
        self._is_exact = True
        starts, lengths = np.array(
            [[round(e.ts * 1000) for e in events], [round(e.dur * 1000) for e in events]], np.int64
        )
        return events, starts, starts + np.maximum(lengths, 0)

    def _one_by_one(self, raw: bytes, is_last: bool) -> tuple[Batch, bytes]:
        text, at, pieces = raw.decode(errors="surrogateescape"), 0, []
        while (at := _SEPARATOR.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self._has_ended = True
                break
            try:
                pieces.append(_value_at(text, at))
                at += len(pieces[-1][0])
            except (ValueError, RecursionError) as error:
                after = _NEXT.search(text, at + getattr(error, "pos", 0))
                if after is None or (may_go_on(error) and not is_last):
                    break
                at, self._skipped = after.end(), self._skipped + 1
        return self._decode_each(pieces), text[at:].encode(errors="surrogateescape")

    def _decode_each(self, pieces: list[tuple[str, Any]]) -> Batch:
        try:
            return self._decode(f"[{','.join(text for text, _ in pieces)}]".encode())
        except (ValueError, ArithmeticError, RecursionError):
            if len(pieces) > 1:
                half = len(pieces) // 2
                a, b = self._decode_each(pieces[:half]), self._decode_each(pieces[half:])
                return a[0] + b[0], np.append(a[1], b[1]), np.append(a[2], b[2])
        try:  # NaN, a control character, bytes that are not UTF-8, or a field of another type
            value = {k: v for k, v in pieces[0][1].items() if v is not None}
            if "dur" in pieces[0][1] and "dur" not in value:
                value.pop("ts", None)
            value |= {name: str(value[name]) for name in ("name", "cat") if name in value}
            return self._decode(json.dumps([value], ensure_ascii=False).encode(errors="replace"))
        except (ValueError, ArithmeticError, RecursionError, AttributeError):
            self._skipped += 1
            return [], np.zeros(0, np.int64), np.zeros(0, np.int64)


def _value_at(text: str, at: int) -> tuple[str, Any]:
    """With its text. From a window, since an error counts all lines that stand before it."""
    length = _WINDOW
    while True:
        window = text[at : at + length]
        try:
            value, end = _raw_decode(window)
            return window[:end], value
        except json.JSONDecodeError as error:
            if len(window) < length or not may_go_on(error):
                raise
        length *= 8
