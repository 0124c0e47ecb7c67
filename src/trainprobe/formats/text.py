"""Turns bytes into text: UTF-8, UTF-16, UTF-32, or GB 18030, which Chinese Windows writes."""

import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import charset_normalizer

from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import opened, read_bounded

_LONGEST_WORD = 16  # of JSON: -Infinity, or the escapes of a surrogate pair
_SAMPLE_BYTES = 1 << 20
_INSIDE_CHARACTERS = bytes(range(0x30, 0x100))  # may be part of one in UTF-8 or GB 18030


def decode(raw: bytes, errors: str = "strict") -> str:
    """Returns the text, with `\\n` at the ends of lines and without DOS's end-of-file mark."""
    text = raw.decode(_encoding(raw), errors)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip("\x1a")


def read_text(path: Path, limit: int, errors: str = "strict") -> str:
    try:
        return decode(read_bounded(path, limit), errors)
    except UnicodeDecodeError:
        raise TrainprobeError(
            f"{path} is not text in a known encoding. Save it as UTF-8."
        ) from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file of any size. Line ends stay as they are, and damaged bytes become U+FFFD."""
    with opened(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        if len(sample) == _SAMPLE_BYTES:  # it must not end inside a character
            sample = sample.rstrip(_INSIDE_CHARACTERS)
            sample += bytes(-len(sample) % 4)
        file.seek(0)
        with io.TextIOWrapper(file, _encoding(sample), "replace", newline="") as text:
            yield text


def _encoding(raw: bytes) -> str:
    # Statistics of language take short files for UTF-16, as they do "中文: a" in GB 18030. So
    # only one form of Unicode competes, and it wins wherever its bytes are valid.
    unicode = json.detect_encoding(raw)
    matches = charset_normalizer.from_bytes(
        raw,
        cp_isolation=[unicode.removesuffix("-sig"), "gb18030"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    valid = [name for match in matches for name in match.could_be_from_charset]
    return "gb18030" if valid == ["gb18030"] else unicode


def encodable(text: str) -> str:
    """JSON, pickles and files' names can hold half a surrogate pair, which UTF-8 cannot."""
    return text.encode("utf-8", "backslashreplace").decode()


def may_go_on(error: Exception) -> bool:
    """Whether JSON failed only for want of the text that follows."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _LONGEST_WORD
    )
