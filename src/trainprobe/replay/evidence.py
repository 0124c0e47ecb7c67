"""What an online check leaves in the run."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from trainprobe.capture.journal import Journal
from trainprobe.replay.examination import KEPT_FAILURES, verdict
from trainprobe.replay.invocation import Invocation
from trainprobe.schema.records import Check

Values = tuple[int, ...]


def stating(result: str, reason: str) -> Callable[[Any, int, Values, Journal], None]:
    """Concludes a call that is not examined."""
    return lambda _, index, values, journal: journal.add_check(Check(index, result, reason=reason))


class Evidence:
    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()

    def add(
        self,
        examine: Callable[[], Check],
        call: Invocation,
        index: int,
        values: Values,
        journal: Journal,
    ) -> None:
        """The check, and the inputs of each operator's first few failures."""
        try:
            check = examine()
        except Exception as error:  # one odd call is no reason to stop recording
            check = verdict("unchecked", f"checking it raised {type(error).__name__}").check
        journal.add_check(replace(check, call=index))
        if check.result != "failed":
            return
        self._failures[call.signature.name] += 1
        if self._failures[call.signature.name] <= KEPT_FAILURES:
            for slot, each in call.inputs.items():
                if slot not in call.signature.unread and journal.has_room(each.array.nbytes):
                    journal.add_tensor(values[slot], each.array)
