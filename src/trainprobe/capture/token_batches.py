"""Reads a batch of tokens: which are padding, which are kept, and where a tensor has their rows."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.records import FITS, LOOSE, MAY_FIT, ROW_SKETCH, Tokens

KEPT_TOKENS = 1024  # of a model call. After so many in a step, half as many ids are kept.
MOST_LOOSE_ROWS = 4 * KEPT_TOKENS
_MOST_OF_ONE_ID = KEPT_TOKENS // 8
_NO_CONTENTS = re.compile(r"mask|pos|label|target|type|cache|len|index|slot|table")
_IDS = re.compile(r"input_ids|tokens$")


class Fit(NamedTuple):
    """`axes` hold a tensor's tokens. They come first, in this order, and the rest is one row."""

    kind: int
    axes: tuple[int, ...]
    count: int  # type: ignore[assignment]


def mixed(numbers: NDArray[Any]) -> NDArray[np.uint32]:
    """A hash that is the same in every release: docs/format.md has its definition."""
    x = numbers.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        x = x * np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(32)
    return x.astype(np.uint32)


def signs(width: int) -> NDArray[np.float32]:
    return (mixed(np.arange(width)) >> np.uint32(31)).astype(np.float32) * -2 + 1


def contents_name(tensors: Mapping[str, Any]) -> str | None:
    """The argument that holds the tokens or samples."""
    names = [name for name in tensors if not _NO_CONTENTS.search(name)]
    return next(filter(_IDS.search, names), next(iter(names), None))


def companion(word: str, contents: str, tensors: Mapping[str, Any]) -> list[str]:
    """The arguments with `word` in their name. A decoder's are not the encoder's."""
    return [
        name
        for name in tensors
        if word in name
        and ("decoder" in name) == ("decoder" in contents)
        and not re.search("encoder|label|loss|completion|head", name)
    ]


def padding_from(
    name: str, mask: NDArray[Any], ids: NDArray[Any] | None
) -> NDArray[np.bool_] | None:
    """Masks come in both senses. Where the name does not tell, padding is all of one id."""
    is_set: NDArray[np.bool_] = mask != 0
    if "pad" in name or "attention_mask" in name:
        return is_set if "pad" in name else ~is_set
    if ids is None or is_set.shape != ids.shape or is_set.all() or not is_set.any():
        return None
    sides = [side for side in (is_set, ~is_set) if len(np.unique(ids[side])) == 1]
    return sides[0] if len(sides) == 1 else None


class TokenChoice:
    """Bounds the rows of a step. Runs that batch the same tokens otherwise still keep many of the
    same ones, since both keep those whose hash is lowest."""

    def __init__(self) -> None:
        self._kept = 0

    def choose(
        self, keys: NDArray[np.uint32], padding: NDArray[np.bool_] | None
    ) -> NDArray[Any] | None:
        """Their indices, or None for all."""
        real = np.arange(len(keys)) if padding is None else np.flatnonzero(~padding)
        limit = 2**32 >> min(self._kept // KEPT_TOKENS, 32)
        if limit == 2**32 and len(keys) <= KEPT_TOKENS:
            self._kept += len(real)
            return None
        order = real[np.argsort(keys[real], kind="stable")]
        ranked = keys[order]
        is_wanted = np.arange(len(order)) - np.searchsorted(ranked, ranked) < _MOST_OF_ONE_ID
        is_wanted &= ranked.astype(np.int64) < limit
        kept = np.sort(order[is_wanted][:KEPT_TOKENS])
        self._kept += len(kept)
        return kept


def keys_of_sketches(sketches: NDArray[np.float32]) -> NDArray[np.uint32]:
    """For choosing only. A cast seldom changes a sign."""
    return mixed((sketches > 0) @ (1 << np.arange(ROW_SKETCH)))


def fit(shape: tuple[int, ...], rows: int, columns: int, of_samples: bool) -> Fit | None:
    """None if a tensor of this shape has no rows."""
    count = rows * columns
    if not shape or 0 in shape:
        return None
    if of_samples:
        if shape[0] != rows and len(shape) > 2 and shape[1] == rows:
            return Fit(FITS, (1,), rows)
        if shape[0] % rows == 0:  # as windows of an image
            return Fit(FITS if len(shape) > 2 else MAY_FIT, (0,), rows)
        return Fit(LOOSE, (0,), shape[0]) if len(shape) == 2 else None
    if shape == (rows, columns) and columns > 1:
        return None  # as log-probabilities, which also depend on the token that follows
    if shape[:2] == (rows, columns):
        return Fit(MAY_FIT if rows == columns > 1 else FITS, (0, 1), count)
    if len(shape) > 2 and shape[:2] == (columns, rows):
        return Fit(FITS, (1, 0), count)
    if len(shape) == 4 and (shape[0], shape[2]) == (rows, columns):
        return Fit(FITS, (0, 2), count)
    if len(shape) > 1 and shape[0] == count:
        return Fit(MAY_FIT, (0,), count)
    if len(shape) in (2, 3):
        return Fit(LOOSE, (0, 1)[: len(shape) - 1], shape[0] * (shape[1] if len(shape) > 2 else 1))
    return None


def kept_in_the_last_columns(tokens: Tokens, shape: tuple[int, ...]) -> bytes:
    """A head may be given only those. Their values will show whether it is so."""
    if len(shape) != 3 or shape[0] != tokens.rows or shape[1] > tokens.columns:
        return b""
    row, column = np.divmod(np.frombuffer(tokens.kept or b"", "<i4"), tokens.columns)
    column = column - (tokens.columns - shape[1])
    return bytes((row * shape[1] + column)[column >= 0].astype("<i4"))
