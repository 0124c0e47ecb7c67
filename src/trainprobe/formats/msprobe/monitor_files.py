"""Reads what TrainerMon, TrainerMonitorV2 or grad_probe wrote as a history."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.msprobe.monitor_folders import PROBE, Start, find_starts
from trainprobe.formats.msprobe.monitor_rows import Rows, Translator
from trainprobe.formats.msprobe.monitor_tables import read_tables
from trainprobe.formats.msprobe.sign_files import read_signs, sign_file
from trainprobe.schema import history
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.history import (
    GRADIENT,
    KINDS,
    ROW,
    SIGNS,
    VECTOR,
    Block,
    History,
    Key,
    RankHistory,
    Series,
    sign_places,
)

_BYTES = np.dtype(f"V{ROW.itemsize}")  # NumPy copies these many times faster than fields


class _Chunk(NamedTuple):
    steps: NDArray[np.int64]  # never falling
    columns: NDArray[Any]
    rows: NDArray[np.void]

    def taken(self, chosen: Any) -> "_Chunk":
        return _Chunk(self.steps[chosen], self.columns[chosen], self.rows[chosen])


def open_monitor_files(path: Path) -> History | None:
    starts = find_starts(path, with_empty=True)
    if not any(start.files for start in starts):
        return None
    by_rank = defaultdict(list)
    for start in starts:
        by_rank[start.rank].append(start)
    ranks: dict[int, RankHistory] = {rank: _Rank(by_rank[rank]) for rank in sorted(by_rank)}
    return History(path, ranks, max(ranks) + 1, is_exact=False)


class _Rank:
    """A later start replaces the steps of earlier ones from its own first step on."""

    def __init__(self, starts: list[Start]) -> None:
        self.series: list[Series] = []
        self.problems: list[str] = []
        self.closing: history.Closing | None = None
        self._numbers: dict[Key, int] = {}
        self._chunks: list[_Chunk] = []
        self._sign_folders: dict[int, Path] = {}
        self._has_stages = False
        self._latest: tuple[list[Series], Any] = [], None  # with their numbers
        for start in starts:
            self._read(start)
        steps = [
            chunk.steps[np.diff(chunk.steps, prepend=-(1 << 62)) > 0] for chunk in self._chunks
        ]
        self.steps: NDArray[np.int64] = np.unique(np.concatenate([np.zeros(0, np.int64), *steps]))
        if self._sign_folders:
            for each in [s for s in self.series if s.key == (GRADIENT, s.key.name, 0, "")]:
                self._number(Series(each.key._replace(metric=SIGNS), each.shape))
        self._sort_series()

    def _read(self, start: Start) -> None:
        chunks, has_norms, translate = list[_Chunk](), False, Translator()
        for kind, table in read_tables(start.files, self.problems):
            has_norms |= "norm" in table
            if "vpp_stage" in table and table["vpp_stage"].max() > 0 and not self._has_stages:
                self._name_first_stage()
            chunks += map(self._chunk, translate(kind, table, self._has_stages))
        if chunks:
            first = min(chunk.steps[0] for chunk in chunks)
            kept = (c.taken(slice(np.searchsorted(c.steps, first))) for c in self._chunks)
            self._chunks = [*kept, *chunks]
            if not has_norms:
                self.problems.append("the files have no column norm, so only NaN was looked for")
        for step in (file.first_step for file in start.files if file.kind == PROBE):
            if (start.folder / f"step{step}").is_dir():
                self._sign_folders[step] = start.folder / f"step{step}"
        self.problems[:] = dict.fromkeys(self.problems)

    def _name_first_stage(self) -> None:
        """Names begin with their virtual stage only where there are several."""
        self._has_stages = True
        self.series = [
            Series(s.key._replace(name=f"0.{s.key.name}"), s.shape, s.dtype) for s in self.series
        ]
        self._numbers = {each.key: number for number, each in enumerate(self.series)}

    def _chunk(self, found: Rows) -> _Chunk:
        if found.series is not self._latest[0]:
            self._latest = found.series, np.array(list(map(self._number, found.series)), np.int32)
        chunk = _Chunk(found.steps, self._latest[1][found.places], found.rows.view(_BYTES))
        if (np.diff(found.steps) >= 0).all():
            return chunk
        return chunk.taken(np.argsort(found.steps, kind="stable"))

    def _number(self, series: Series) -> int:
        number = self._numbers.setdefault(series.key, len(self.series))
        if number == len(self.series):
            self.series.append(series)
        elif series.dtype and not self.series[number].dtype:  # it was absent at first
            self.series[number] = series
        return number

    def _sort_series(self) -> None:
        """In order of computing. msprobe lists the gradient of a module's input first."""
        first_of_module: dict[tuple[Any, ...], int] = {}

        def order(number: int) -> tuple[int, ...]:
            kind, name, micro, _ = self.series[number].key
            place, is_input = number, False
            if kind == history.ACTIVATION_GRADIENT:
                module, _, side = name.rpartition(".")
                place = first_of_module.setdefault((module, micro), number)
                is_input = side.startswith("input")
            return KINDS.index(kind) if kind in KINDS else len(KINDS), micro, place, is_input

        numbers = sorted(range(len(self.series)), key=order)
        self.series, self._columns = [self.series[n] for n in numbers], np.argsort(numbers)

    def block(self, first: int, last: int, with_vectors: bool = False) -> Block:
        steps = self.steps[slice(*np.searchsorted(self.steps, [first, last + 1]))]
        shape = len(steps), len(self.series)
        block = Block(steps, np.zeros(shape, ROW), np.zeros(len(steps), bool))
        cells = block.rows.view(_BYTES).reshape(-1)
        for chunk in self._chunks:
            if not len(chunk.steps) or chunk.steps[0] > last or chunk.steps[-1] < first:
                continue
            part = slice(*np.searchsorted(chunk.steps, [first, last + 1]))
            turns = np.searchsorted(steps, chunk.steps[part])
            cells[turns * shape[1] + self._columns[chunk.columns[part]]] = chunk.rows[part]
        if with_vectors:
            block.vectors = np.zeros(shape, VECTOR)
            self._add_signs(block, block.vectors)
        return block

    def _add_signs(self, block: Block, vectors: NDArray[np.void]) -> None:
        signed = [(n, each) for n, each in enumerate(self.series) if each.key.metric == SIGNS]
        for at, step in enumerate(block.steps.tolist()):
            for column, each in signed if step in self._sign_folders else ():
                try:
                    signs = read_signs(sign_file(self._sign_folders[step], each.key.name))
                    if signs.size != math.prod(each.shape):
                        raise TrainprobeError(f"the signs of {each.key.name} have another shape")
                except TrainprobeError as error:
                    if not any(text.startswith("some signs") for text in self.problems):
                        self.problems.append(f"some signs are left out: {str(error).rstrip('.')}")
                    continue
                kept = signs[np.unravel_index(sign_places(signs.size), signs.shape)]
                block.rows["count"][at, column] = len(kept)
                vectors[at, column] = np.packbits(kept).tobytes().ljust(VECTOR.itemsize, b"\0")
