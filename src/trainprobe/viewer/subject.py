"""What a page shows. A file holds a subject's answers, and a server asks for them on demand."""

import gzip
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from trainprobe.report.contents import strict
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.hidden import without_digests

Data = dict[str, Any]
_TONES = {0: "good", 1: "bad", 3: "unknown"}  # by exit code


class Subject(Protocol):
    index: Data  # enough for the verdict, so that it shows before anything else is unpacked

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data | bytes:
        """Bytes are a file to download, gzipped. Raises LookupError for an unknown key."""

    def keys(self) -> Iterator[str]:
        """For a file, the most telling first. Each is a kind and numbers: "step/0/3"."""


def packed(subject: Subject, key: str) -> bytes:
    """The gzipped answer. One that cannot be read says why, and leaves the others whole."""
    kind, *parts = key.split("/")
    if not all(part.isascii() and part.isdecimal() and len(part) < 19 for part in parts):
        raise LookupError(key)
    try:
        answer = subject.answer(kind, tuple(map(int, parts)))
    except TrainprobeError as error:
        answer = {"problem": str(error)}
    if isinstance(answer, bytes):
        return answer
    return gzip.compress(as_json(answer).encode(), compresslevel=3, mtime=0)


def as_json(data: Data) -> str:
    try:
        text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    except ValueError:
        text = json.dumps(strict(data), separators=(",", ":"))
    return without_digests(text)


def rounded(number: float | None, digits: int = 3) -> float | None:
    if number is None or not math.isfinite(number):
        return None
    return float(f"{number:.{digits}g}")


def summary_of(lines: Iterable[str], exit_code: int) -> Data:
    """From a command's report, whose first line is the status, two spaces and a title."""
    first, *rest = map(printable, lines)
    status, _, title = first.partition("  ")
    return {"status": status, "tone": _TONES[exit_code], "title": title, "lines": rest}
