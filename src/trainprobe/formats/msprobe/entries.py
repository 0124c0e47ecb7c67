"""Reads a dump's JSON one entry at a time, so that a file that was cut short yields what it has."""

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from trainprobe.formats.guards import MAX_NAME
from trainprobe.formats.msprobe.unparsed import Outline
from trainprobe.formats.text import encodable, may_go_on, open_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.redaction import redact_frame

_CHUNK = 1 << 18  # the allocator hands larger ones back to the system each time
_BATCH, _AFTER_A_FAILURE = 1 << 16, 100
_MAX_ENTRY, _MAX_KEY = 256 << 20, 1 << 20
_KEY = re.compile(r'\s*(?:,\s*)?(?:"([^"\\]*(?:\\.[^"\\]*){0,4096})"\s*:\s*|(\}))')
_BEFORE_A_VALUE, _NUMBER_GOES_ON = re.compile(r"\s*(?=\S)"), re.compile(r"[.eE]?[+-]?\Z")
_BLANK = " \t\r\n\0\x1a"
_OPENING = re.compile(r"\s*\{")
_decode = json.JSONDecoder(strict=False).raw_decode  # takes bare NaN and Infinity
_decode_outlines = msgspec.json.Decoder(dict[str, Outline]).decode


class _CutShortError(Exception):
    pass


class JsonEntries:
    """The members of a file's object, or of the object under the key `inside`.

    With `outlines`, most come as an `Outline`, and the others in full.
    """

    def __init__(self, path: Path, inside: str | None = None, outlines: bool = False) -> None:
        self.path, self._inside, self._outlines = path, inside, outlines
        self.header: dict[str, Any] = {}  # the other top-level keys, as far as the file was read
        self.problem = ""  # why the entries ended early

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        self._text, self._at, count, found = "", 0, 0, self._inside is None
        try:
            with open_text(self.path) as file:
                self._file, self._slowly = file, 0
                for key in self._keys() if self._inside is not None else [None]:
                    if key != self._inside:
                        self.header[str(key)] = self._value()
                        continue
                    found = True
                    for batch in self._members():
                        yield from batch.items()
                        count += len(batch)
                self._end()
        except _CutShortError:
            self.problem = f"{self.path.name} is cut short or damaged after {count:,} whole entries"
            found = found or "task" in self.header or not self._text.strip()
        if not found:
            raise TrainprobeError(
                f"{self.path} is not a dump of msprobe. "
                "Give a dump.json or debug.json, or a folder of them."
            )

    def _more(self) -> None:
        waiting = len(self._text) - self._at
        more = self._file.read(max(_CHUNK, waiting)) if waiting < _MAX_ENTRY else ""
        if not more:
            raise _CutShortError
        self._text, self._at = self._text[self._at :] + more, 0

    def _end(self) -> None:
        """After a stray brace, the object seems whole while entries follow it."""
        rest = self._text[self._at :] + self._file.read(_CHUNK)
        if rest.strip(_BLANK):
            raise _CutShortError

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        while not (match := pattern.match(self._text, self._at)):
            if len(self._text) - self._at > _MAX_KEY:
                raise _CutShortError
            self._more()
        self._at = match.end()
        return match

    def _keys(self) -> Iterator[str]:
        self._match(_OPENING)
        while not (match := self._match(_KEY))[2]:
            yield _unescaped(match[1]) if "\\" in match[1] else match[1]

    def _members(self) -> Iterator[dict[str, Any]]:
        for key in self._keys():
            # A line that is indented as this key's was begins another member.
            line = self._text.rfind("\n", 0, self._at)
            separator = "," + self._text[line : self._text.find('"', line) + 1]
            yield {key: self._value()}
            while line >= 0 and (batch := self._batch(separator)):
                yield batch

    def _batch(self, separator: str) -> dict[str, Any] | None:
        """Many members at once, several times as fast. None if they are not strict JSON."""
        if len(self._text) - self._at < _BATCH:
            with suppress(_CutShortError):  # the end of the file
                self._more()
        end = self._text.rfind(separator, self._at, self._at + _BATCH)
        if end <= self._at or self._text[self._at] != "," or self._slowly > 0:
            self._slowly -= 1
            return None
        try:
            batch = self._decoded(f"{{{self._text[self._at + 1 : end]}}}")
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            self._slowly = _AFTER_A_FAILURE
            return None
        self._at = end
        return batch

    def _decoded(self, text: str) -> dict[str, Any]:
        if self._outlines:
            with suppress(msgspec.ValidationError):  # saved values have any form
                return _decode_outlines(text)
        return msgspec.json.decode(text, type=dict[str, Any])

    def _value(self) -> Any:
        while True:
            self._match(_BEFORE_A_VALUE)
            try:
                value, end = _decode(self._text, self._at)
                if isinstance(value, dict | list) or not _NUMBER_GOES_ON.match(self._text, end):
                    self._at = end
                    return value
            except (ValueError, RecursionError) as error:
                if not may_go_on(error):
                    raise _CutShortError from None
            self._more()


def _unescaped(key: str) -> str:
    try:
        return encodable(str(_decode(f'"{key}"')[0]))
    except ValueError:
        return key


@contextmanager
def without_collection() -> Iterator[None]:
    """What is read forms no cycles, and searching it for some would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_stacks(folder: Path) -> dict[str, list[str]]:
    """Each entry's frames, innermost first, from either form of stack.json. It may be absent."""
    path = folder / "stack.json"
    return read_stack_file(path) if path.is_file() else {}


def read_stack_file(path: Path) -> dict[str, list[str]]:
    groups = (stack_group(key, value) for key, value in JsonEntries(path))
    return {name: frames for names, frames in groups for name in names}


def stack_group(key: str, value: Any) -> tuple[list[str], list[str]]:
    """Returns the entries that a member of stack.json names, and their redacted frames.

    A member is `entry: frames`, or in the grouped form `number: [entries, frames]`.
    """
    if not isinstance(value, list):
        return [], []
    if len(value) == 2 and all(isinstance(part, list) for part in value):
        return list(map(str, value[0])), _frames(value[1])
    return [key], _frames(value)


def _frames(stack: list[Any]) -> list[str]:
    return [redact_frame(str(frame)[:MAX_NAME]) for frame in stack]


def read_parents(folder: Path) -> dict[str, str | None]:
    """construct.json, in which a parent may come with a micro step. It may be absent."""
    path, parents = folder / "construct.json", dict[str, str | None]()
    for key, value in JsonEntries(path) if path.is_file() else ():
        parent = value[0] if isinstance(value, list) and value else value
        if parent is None or isinstance(parent, str):
            parents[key] = parent
    return parents
