"""Walks a protocol buffer in a file, without a schema and without reading what is skipped."""

from collections.abc import Iterator
from typing import IO

_MAX_TEXT = 1 << 16


def fields(file: IO[bytes], end: int) -> Iterator[tuple[int, int]]:
    """Each field's number and length, with the file at its start. An integer n comes as ~n."""
    while file.tell() < end:
        (number, wire), value = divmod(_varint(file), 8), _varint(file)
        if wire not in (0, 2) or not number:
            raise ValueError("it is damaged or encrypted")
        after = file.tell() + (value if wire else 0)
        if after > end:
            raise ValueError("it is cut short")
        yield number, value if wire else ~value
        file.seek(after)


def integers(file: IO[bytes], length: int) -> Iterator[int]:
    """Of one field that is repeated, whether it is packed or not."""
    end = file.tell() + min(length, _MAX_TEXT)
    if length < 0:
        yield ~length
    while file.tell() < end:
        yield _varint(file)


def text(file: IO[bytes], length: int) -> str:
    if not 0 <= length <= _MAX_TEXT:
        raise ValueError("a name in it is damaged")
    return file.read(length).decode("utf-8", "backslashreplace")


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise ValueError("it is cut short")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it is damaged or encrypted")
