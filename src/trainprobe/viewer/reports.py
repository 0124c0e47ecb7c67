"""A report that is some lines and a table: checkpoints, configurations and saved values."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from trainprobe.viewer.subject import Data, summary_of

_MOST_ROWS = 200_000


class Report:
    """A subject."""

    def __init__(
        self,
        paths: Iterable[object],
        text: str,
        exit_code: int,
        columns: Iterable[str],
        rows: Iterable[list[Any]],
    ) -> None:
        kept = list(islice(rows, _MOST_ROWS + 1))
        names = list(columns)
        self._table = {"columns": names, "rows": kept[:_MOST_ROWS]}
        cut = [f"The table has the first {_MOST_ROWS:,} rows; --csv writes all."]
        summary = summary_of(text.splitlines() + cut * (len(kept) > _MOST_ROWS), exit_code)
        self.index: Data = {"view": "report", "paths": list(map(str, paths)), "summary": summary}
        if {"A", "B"} <= set(names):  # as the report calls them
            self.index["roles"] = ["A", "B"]

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data:
        return {"rows": self._table}[kind]

    def keys(self) -> Iterator[str]:
        yield "rows"
