"""A report that is some lines and a table: checkpoints, configurations and saved values."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from trainprobe.viewer.subject import Data, summary_of

_MOST_ROWS = 200_000
_SIDES = ("reference", "suspect")


class Report:
    """A subject."""

    def __init__(
        self,
        paths: Iterable[object],
        text: str,
        exit_code: int,
        columns: Mapping[str, type],
        rows: Iterable[list[Any]],
    ) -> None:
        kept = list(islice(rows, _MOST_ROWS + 1))
        shown = _arranged(columns)
        cells = [[_joined(row, at) for at in shown.values()] for row in kept[:_MOST_ROWS]]
        numeric = [columns.get(name, str) is not str for name in shown]
        self._table = {"columns": list(shown), "numeric": numeric, "rows": cells}
        lines = text.replace(
            "\n    ", ": "
        ).splitlines()  # a page has room for a name and its error
        cut = [f"The table has the first {_MOST_ROWS:,} rows; --csv writes all."]
        summary = summary_of(lines + cut * (len(kept) > _MOST_ROWS), exit_code)
        self.index: Data = {"view": "report", "paths": list(map(str, paths)), "summary": summary}
        if {"A", "B"} <= set(columns):  # as the report calls them
            self.index["roles"] = ["A", "B"]

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data:
        return {"rows": self._table}[kind]

    def keys(self) -> Iterator[str]:
        yield "rows"


def _arranged(columns: Mapping[str, type]) -> dict[str, list[int]]:
    """A page is narrower than a CSV file. So the name comes first, the two sides share a column,
    and the errors and those columns follow the result. Returns the places in a row that each
    column shows."""
    shown: dict[str, list[int]] = {}
    for place, name in enumerate(columns):
        side, _, rest = name.partition("_")
        is_paired = side in _SIDES and all(name.replace(side, s) in columns for s in _SIDES)
        shown.setdefault((rest or "name") if is_paired else name, []).append(place)
    order = sorted(shown, key=lambda name: name != "name")
    if "result" in order:
        figures = [name for name in order if columns.get(name) is float]
        figures += [name for name in order if name != "name" and len(shown[name]) > 1]
        order = [name for name in order if name not in figures]
        order[order.index("result") + 1 : order.index("result") + 1] = figures
    return {name: shown[name] for name in order}


def _joined(row: list[Any], places: list[int]) -> Any:
    if len(places) == 1:
        return row[places[0]]
    return " \N{RIGHTWARDS ARROW} ".join(dict.fromkeys(row[at] for at in places if row[at]))
