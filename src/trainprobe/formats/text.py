"""Reads text files as editors on any system save them."""

import codecs
import json
from contextlib import suppress
from pathlib import Path

from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import read_bounded

_LONGEST_WORD = 16  # of JSON: -Infinity, or the escapes of a surrogate pair
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int) -> str:
    """UTF-8, UTF-16 or UTF-32, or else GB 18030, which Chinese Windows writes."""
    raw = read_bounded(path, limit)
    for encoding in _candidates(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise TrainprobeError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def encodable(text: str) -> str:
    """JSON, pickles and files' names can hold half a surrogate pair, which UTF-8 cannot."""
    return text.encode("utf-8", "backslashreplace").decode()


def may_go_on(error: Exception) -> bool:
    """Whether JSON failed only for want of the text that follows."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _LONGEST_WORD
    )


def guess_encoding(start: bytes) -> str:
    """Of a file that is too large to read at once, from its first bytes."""
    for encoding in _candidates(start):
        with suppress(UnicodeError):
            codecs.getincrementaldecoder(encoding)().decode(start)
            return encoding
    return "utf-8"


def _candidates(raw: bytes) -> list[str]:
    encodings = [name for mark, name in _MARKS if raw.startswith(mark)][:1]
    if not encodings and b"\0" in raw[:2]:
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    return encodings or ["utf-8-sig", "gb18030"]
