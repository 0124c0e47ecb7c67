"""Copies a trace that Kineto has written, piece by piece, with trainprobe's additions.

An event of a form that is not known here is copied as it is.
"""

import errno
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from trainprobe.capture.profiling.origins import Origin, origin_of
from trainprobe.store.redaction import redact_text

_PIECE, _EDGE = 1 << 20, 1 << 16
_COMPILED_GRAPH = "## Call CompiledFxGraph "  # its hash would be taken for a key
_EVENT_END = b"\n  },"
_EVENT = re.compile(
    rb'\{\s*"ph": "X",\s*"cat": "(?P<kind>python_function|(?:gpu_)?user_annotation)",\s*'
    rb'"name": "(?P<name>.*?(?:\n(?!  ).*?)*?)",\s*'
    rb'(?P<span>"pid": \d+,\s*"tid": \d+,\s*"ts": (?P<us>\d+)\.(?P<ns>\d{3}),\s*"dur": [\d.]+)'
    rb'(?:\s*,\s*"args": \{(?P<args>[^{}]*)\}\s*\},\s*)?'
)
_IDS = re.compile(rb'"Python parent id": (\w+), "Python id": (\d+)')
_BASE = re.compile(rb'"baseTimeNanoseconds": (\d+)')
_TRACE_NAME = re.compile(rb'"traceName": ".*?\.json"')


def copy_trace(
    source: Path,
    target: BinaryIO,
    name: str,
    summary: Mapping[str, Any],
    lines: Mapping[int, str],
    renamed: Mapping[str, str],
) -> None:
    """`lines` are by the start of a call, in ns. `renamed` holds new names of annotations."""
    with source.open("rb") as file:
        head = file.read(_EDGE)
        file.seek(max(os.fstat(file.fileno()).st_size - _EDGE, 0))
        tail = file.read()
        # Kineto raises nothing when it cannot write.
        if not (tail.rstrip().endswith(b"}") and b'"traceName"' in tail):
            raise OSError(errno.EIO, "the profiler could write only a part of it")
        base = _BASE.search(head + tail)
        events = _Events(int(base[1]) if base else 0, lines, renamed)
        file.seek(head.index(b"{") + 1)
        target.write(b'{"trainprobe": %s,' % json.dumps(summary).encode())
        for piece in _pieces(file):
            piece = _TRACE_NAME.sub(lambda _: b'"traceName": ' + _quoted(name), piece)
            target.write(_EVENT.sub(events.rewritten, piece))


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    rest = b""
    while more := file.read(_PIECE):
        events, end, rest = (rest + more).rpartition(_EVENT_END)
        if not end and len(rest) > 2 * _PIECE:
            events, rest = rest, b""
        yield events + end
    yield rest


class _Events:
    def __init__(self, base_ns: int, lines: Mapping[int, str], renamed: Mapping[str, str]) -> None:
        self._base_ns, self._lines, self._renamed = base_ns, lines, renamed
        self._dropped: dict[bytes, bytes] = {}  # each frame's id, and its nearest kept caller's
        self._origin, self._quoted = cache(_origin_of_frame), cache(_quoted)
        self._name = cache(self._valid_name)

    def rewritten(self, event: re.Match[bytes]) -> bytes:
        is_frame = event["kind"] == b"python_function"
        start, end = (at - event.start() for at in event.span("name"))
        name = self._name(event["name"], is_frame)
        text = event[0][: start - 1] + name + event[0][end + 1 :]
        if not is_frame:
            return text
        text = self._frame(event, text)
        line = self._lines.get(self._base_ns + int(event["us"] + event["ns"]))
        if line is None:
            return text
        added = b'{"ph": "X", "cat": "source_line", "name": %s, %s},\n  '
        return added % (self._quoted(line), b" ".join(event["span"].split())) + text

    def _frame(self, event: re.Match[bytes], text: bytes) -> bytes:
        """Leaves out trainprobe's frames, and those of Python's that they call."""
        if not (ids := _IDS.search(event["args"] or b"")):
            return text
        parent, own = ids.groups()
        origin, kept = self._origin(event["name"]), self._dropped.get(parent)
        if origin is Origin.TRAINPROBE or (kept and origin is Origin.PYTHON):
            self._dropped[own] = kept or parent
            return b""
        if kept is None:
            return text
        return text.replace(ids[0], b'"Python parent id": %s, "Python id": %s' % (kept, own))

    def _valid_name(self, raw: bytes, is_frame: bool) -> bytes:
        """Kineto escapes no quotes, and names the frames of freed code by whatever lies there."""
        name = raw.decode(errors="replace")
        with suppress(ValueError):
            name = json.loads(f'"{name}"')
        if is_frame or name.startswith(_COMPILED_GRAPH):
            return _quoted(name)
        return _quoted(self._renamed.get(name) or redact_text(name))


def _origin_of_frame(name: bytes) -> Origin:
    if name.startswith(b"<built-in "):
        return Origin.PYTHON
    return origin_of(name.decode(errors="replace").rpartition("(")[0])


def _quoted(text: str) -> bytes:
    return json.dumps(text).encode()
