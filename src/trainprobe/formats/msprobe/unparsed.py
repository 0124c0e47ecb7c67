"""Values that are still JSON text. A tensor is described anew by every call that meets it, in the
same words, so most descriptions need never be parsed."""

import json
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
# An entry whose arguments, results and weights are left as text.
Outline = dict[str, list[Raw] | dict[str, Raw] | bool | None]

_REMEMBERED = 4096  # a tensor is seldom read long after it was made
_decode = msgspec.json.Decoder().decode


def _parse(text: bytes) -> Any:
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass
    try:
        return json.loads(text, strict=False)  # takes a number out of range, and a lone surrogate
    except (ValueError, RecursionError):
        return None


def parsed(value: Any, depth: int = 2) -> Any:
    """An outline, or a part of one, in full."""
    if type(value) is Raw:
        return _parse(bytes(value))
    if depth and type(value) is dict:
        return {key: parsed(inner, depth - 1) for key, inner in value.items()}
    if depth and type(value) is list:
        return [parsed(inner, depth - 1) for inner in value]
    return value


class Converter(dict[bytes, T], Generic[T]):
    """Remembers what it made of the latest texts."""

    def convert(self, value: Any) -> T:
        raise NotImplementedError

    def convert_all(self, values: list[Any]) -> list[T]:
        """Either all of `values` are text, or none is."""
        if values and type(values[0]) is Raw:
            return [self[b"" + value] for value in values]  # in half the time of bytes()
        return list(map(self.convert, values))

    def __missing__(self, text: bytes) -> T:
        if len(self) >= _REMEMBERED:
            self.clear()
        made = self[text] = self.convert(_parse(text))
        return made
