"""Makes sequences of the tokens of a step's model calls, however those were padded or packed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare.batching.sketches import Sketches, nearest, sketch_of
from trainprobe.schema.columns import Mask
from trainprobe.schema.records import NONE, Tokens

Indices = NDArray[np.int64]
_CAST = 0.05  # a sample that is given as floats is the same one within this


class Batches(NamedTuple):
    """Some of a step's model calls."""

    records: dict[int, Tokens]  # by their index in the step
    streams: dict[int, int]  # only tokens of one stream pair, such as those of a decoder
    is_time_first: bool = False  # each column is a sequence


class Segment(NamedTuple):
    """Tokens that seem to follow each other in one sequence."""

    tokens: Indices
    is_beginning: bool  # of its sequence, as far as is known


@dataclass(frozen=True)
class Sequences:
    """One run's tokens, numbered through its model calls. Each array has an entry for each."""

    batches: dict[int, Tokens]
    first: dict[int, int]  # the number of each batch's first token
    keys: Indices  # equal for equal contents, in both runs
    batch: Indices
    position: Indices  # as the model was told; NONE if it was not
    is_kept: Mask
    is_continued: Mask  # its call goes on from an earlier one, through a cache
    is_decoded: Mask  # a token at a time
    in_padded_row: Mask
    has_padding_id: Mask
    may_be_padding: Mask  # in a run of such ids that ends a row, with no mask to tell
    offset: Indices  # how many tokens of any sequence precede it in its row
    segment: Indices  # NONE for padding
    depth: Indices  # its place in its segment
    segments: list[Segment]

    @property
    def positions_or_depths(self) -> Indices:
        return np.where(self.position == NONE, self.depth, self.position)

    def place(self, token: int) -> tuple[int, int, int]:
        """The model call, the row and the column."""
        batch = int(self.batch[token])
        row, column = divmod(token - self.first[batch], self.batches[batch].columns)
        return list(self.batches).index(batch), row, column


def sequences_of(sides: Sequence[Batches], guesses: bool = True) -> tuple[Sequences, Sequences]:
    """With `guesses`, tokens may be padding without a mask, or rejected drafts."""
    keys = _keys(sides)
    readers = [_Reader(side, own, guesses) for side, own in zip(sides, keys, strict=True)]
    padding_ids = np.unique(np.concatenate([each.padding_ids() for each in readers]))
    return readers[0].sequences(padding_ids), readers[1].sequences(padding_ids)


def _keys(sides: Sequence[Batches]) -> list[Indices]:
    """Floats are numbered by the reference's sample that they are, up to a cast."""
    found: list[dict[int, Indices]] = [{}, {}]
    count = 0
    for width in {each.width for side in sides for each in side.records.values()}:
        known: Sketches = np.zeros((0, 0))
        for side, own in zip(sides, found, strict=True):
            chosen = {i: each for i, each in side.records.items() if each.width == width}
            contents = b"".join(each.contents for each in chosen.values())
            if width:
                distinct, keys = np.unique(
                    np.nan_to_num(sketch_of(contents)), axis=0, return_inverse=True
                )
                numbers = (1 << 32) + count + np.arange(len(distinct))
                if own is found[1] and len(known) and len(distinct):
                    twins, errors = nearest(distinct, known)
                    numbers = np.where(errors < _CAST, numbers[0] - len(known) + twins, numbers)
                known, count, keys = distinct, count + len(distinct), numbers[keys.reshape(-1)]
            else:
                keys = np.frombuffer(contents, "<u4").astype(np.int64)
            ends = np.cumsum([each.rows * each.columns for each in chosen.values()], dtype=int)
            for index, part in zip(chosen, np.split(keys, ends), strict=False):
                own[index] = part + (side.streams[index] << 40)
    return [np.concatenate([own[i] for i in sorted(own)]) for own in found]


class _Reader:
    def __init__(self, side: Batches, keys: Indices, guesses: bool) -> None:
        self._guesses = guesses
        self._side, self._keys, records = side, keys, side.records
        sizes = [each.rows * each.columns for each in records.values()]
        self._first = dict(zip(records, np.cumsum([0, *sizes]).tolist(), strict=False))
        self._batch = np.repeat(list(records), sizes)
        self._position = self._spread("positions", "<i4", NONE).astype(np.int64)
        self._is_masked = self._spread("padding", "u1", 0) != 0
        self._has_mask = np.repeat([bool(each.padding) for each in records.values()], sizes)
        self._is_continued = np.zeros(len(keys), bool)
        self._is_rejected = np.zeros(len(keys), bool)
        self._lines = [line[~self._is_rejected[line]] for line in self._link_rows()]

    def _spread(self, field: str, dtype: str, otherwise: int) -> NDArray[Any]:
        return np.concatenate(
            [
                np.frombuffer(stored, dtype)
                if (stored := getattr(each, field))
                else np.full(each.rows * each.columns, otherwise, dtype)
                for each in self._side.records.values()
            ]
        )

    def _grid(self, index: int) -> Indices:
        record = self._side.records[index]
        first: int = self._first[index]
        grid = np.arange(first, first + record.rows * record.columns).reshape(record.rows, -1)
        return grid.T if self._side.is_time_first and record.rows > 1 else grid

    def _link_rows(self) -> list[Indices]:
        """Each row, with the rows of later calls that go on from it."""
        lines: list[list[Indices]] = []
        latest: dict[int, tuple[Indices, list[list[Indices]]]] = {}
        for index in self._side.records:
            grid, stream = self._grid(index), self._side.streams[index]
            before, own = latest.get(stream, (None, []))
            if before is not None and (
                self._takes_back(grid, before) or self._goes_on(index, grid, before)
            ):
                self._is_continued[grid] = True
            else:
                own = [[] for _ in grid]
                lines += own
            for line, row in zip(own, grid, strict=True):
                line.append(row)
            latest[stream] = grid, own
        return [np.concatenate(line) for line in lines]

    def _takes_back(self, grid: Indices, before: Indices) -> bool:
        """Speculative decoding goes on from the first draft that it rejects."""
        now, then = self._position[grid], self._position[before]
        if len(grid) != 1 or len(before) != 1 or not 0 <= then[0, 0] < now[0, 0] <= then[0, -1]:
            return False
        if not self._guesses or (np.diff(now) != 1).any() or (np.diff(then) != 1).any():
            return False
        self._is_rejected[before[then >= now[0, 0]]] = True
        return True

    def _goes_on(self, index: int, grid: Indices, before: Indices) -> bool:
        record, positions = self._side.records[index], self._position[grid]
        if len(grid) != len(before):
            return False
        if not record.positions:
            return record.columns == 1 and not (record.width or record.is_trained)
        if record.columns == 1 and record.rows > 1:
            return bool((positions > 0).any())
        follows = np.diff(positions, axis=1, prepend=self._position[before[:, -1:]]) == 1
        return bool((follows & ~self._is_masked[grid]).all(axis=1).any())

    def padding_ids(self) -> Indices:
        """What masks hide, and what is repeated at either end of a row that has no mask. A row
        that has ended is fed padding while the others decode."""
        masked = np.unique(self._keys[self._is_masked])
        found = [masked if len(masked) <= len(set(self._side.streams.values())) else masked[:0]]
        for line in (each for each in self._lines if self._guesses and len(each) > 2):
            keys = self._keys[line]
            # A row that is alone in its batch needs no padding before it.
            may_lead = len(self._grid(int(self._batch[line[0]]))) > 1
            if keys[0] == keys[1] and may_lead and not self._has_mask[line[0]]:
                found.append(keys[:1])
            if keys[-1] == keys[-2] and (
                self._is_continued[line[-1]] or not self._has_mask[line[-1]]
            ):
                found.append(keys[-1:])
        return np.concatenate(found)

    def sequences(self, padding_ids: Indices) -> Sequences:
        count, has_id = len(self._keys), np.isin(self._keys, padding_ids)
        is_padding, may_be = self._is_masked.copy(), np.zeros(count, bool)
        segments: list[Segment] = []
        for line in self._lines:
            tokens = line[~self._is_masked[line]]
            if len(others := np.flatnonzero(~has_id[tokens])):
                if self._position[line[0]] < 2:
                    is_padding[tokens[: others[0]]] = True
                tail = tokens[others[-1] + 1 :]
                may_be[tail] = ~(self._has_mask[tail] | self._is_continued[tail])
            for each in self._segments(line, line[~is_padding[line]]):
                # A packed row may end in a document of padding.
                if each.is_beginning and len(others) and has_id[each.tokens].all():
                    is_padding[each.tokens] = True
                else:
                    segments.append(each)
        segment, depth = np.full(count, NONE), np.zeros(count, np.int64)
        is_continued, is_decoded = self._is_continued, np.zeros(count, bool)
        for number, (tokens, is_beginning) in enumerate(segments):
            segment[tokens], depth[tokens] = number, np.arange(len(tokens))
            is_continued[tokens] |= not is_beginning
            calls, sizes = np.unique(self._batch[tokens], return_inverse=True, return_counts=True)[
                1:
            ]
            is_decoded[tokens] = is_continued[tokens] & (sizes[calls] <= 2)  # two may merge
        offset, in_padded_row, is_kept = depth.copy(), may_be.copy(), np.ones(count, bool)
        for index, record in self._side.records.items():
            grid = self._grid(index)
            offset[grid] = (~is_padding[grid]).cumsum(1) - 1
            if record.kept is not None:
                is_kept[grid] = False
                is_kept[self._first[index] + np.frombuffer(record.kept, "<i4")] = True
        for line in self._lines:
            in_padded_row[line] = (is_padding[line] | may_be[line]).any()
        return Sequences(
            *(self._side.records, self._first, self._keys, self._batch, self._position),
            *(is_kept, is_continued, is_decoded, in_padded_row, has_id, may_be),
            *(offset, segment, depth, segments),
        )

    def _segments(self, line: Indices, tokens: Indices) -> Iterator[Segment]:
        positions = self._position[tokens]
        breaks = np.flatnonzero((np.diff(positions) != 1) & (positions[1:] != NONE)) + 1
        for number, part in enumerate(np.split(tokens, breaks) if len(tokens) else ()):
            follows_padding = not number and part[0] != line[0]
            yield Segment(part, bool(self._position[part[0]] <= 0 or follows_padding))
