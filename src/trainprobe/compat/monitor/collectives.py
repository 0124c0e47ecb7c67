"""Chooses among the rows of collectives, as `cc_codeline` and its neighbours ask."""

import sys

from trainprobe.compat.monitor.requests import Record
from trainprobe.compat.monitor.settings import Collectives
from trainprobe.report.verdict import printable
from trainprobe.schema.history import COLLECTIVE


class CollectiveFilter:
    def __init__(self, wanted: Collectives) -> None:
        self._wanted, self._listed = wanted, set[str]()

    def kept(self, records: list[Record]) -> list[Record]:
        return [each for each in records if each.key.kind != COLLECTIVE or self._keeps(each.name)]

    def _keeps(self, name: str) -> bool:
        """Names look like `all_reduce at train.py:23.input`."""
        call, _, side = name.rpartition(".")
        wanted, place = self._wanted, call.partition(" at ")[2]
        if wanted.only_lists:
            if call not in self._listed:
                self._listed.add(call)
                print(printable(f"trainprobe: {call}"), file=sys.stderr)
            return False
        is_chosen = not wanted.places or place in wanted.places
        return is_chosen and (wanted.with_inputs or side.startswith("output"))
