"""One collective, added up over its ranks: did each get what the others sent?"""

import math
from typing import Any

import numpy as np

from trainprobe.analysis.ranks.parts import Form, Part
from trainprobe.analysis.ranks.sets import Where, named, odd_and_usual
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import NONE

_SAME_FOR_ALL = ("all_reduce", "broadcast", "all_gather")
_MOVING = ("all_gather", "gather", "scatter", "all_to_all")
_MOST_RESULTS = 8


class Camp:
    """Ranks that did or got the same."""

    __slots__ = ("first", "mask")

    def __init__(self, first: Part) -> None:
        self.first, self.mask = first, 0


class MatchedCollective:
    """Its size does not grow with the number of ranks."""

    __slots__ = (
        "_norms",
        "_results",
        "_sketches",
        "_squares",
        "_usable",
        "forms",
        "present",
        "sequences",
        "served",
        "sites",
    )

    def __init__(self) -> None:
        self.forms: dict[Form, Camp] = {}
        self.present = self.served = 0  # ranks that called it, and that were seen to complete it
        self.sequences: set[int] = set()  # no more than two of each: one means that all agree
        self.sites: set[int] = set()
        self._results: dict[bytes, Camp] = {}
        self._sketches: list[Any] = []  # sums over what was sent, tensor by tensor
        self._norms: list[float] = []
        self._squares = [0.0, 0.0]  # of all that was sent, and received
        self._usable = True

    def add(self, part: Part) -> None:
        bit, pattern = 1 << part.where.rank, part.form.pattern
        self.present |= bit
        for seen, own in (self.sequences, part.sequence), (self.sites, part.site):
            seen.update([own] * (len(seen) < 2))
        self.forms.setdefault(part.form, Camp(part)).mask |= bit
        if part.received and all(part.received):
            self.served |= bit
            key = b"".join(raw[:8] for raw in part.received)
            if key in self._results or len(self._results) < _MOST_RESULTS:
                self._results.setdefault(key, Camp(part)).mask |= bit
        self._usable &= all(part.sent) and all(part.received) and len(self.forms) == 1
        if self._usable and (pattern in _MOVING or part.form.reduction in ("sum", "avg")):
            self._add_values(part)

    @property
    def is_confirmed(self) -> bool:
        """Whether the backend, too, counts these calls as one collective."""
        return len(self.sequences) == 1 and NONE not in self.sequences

    def _add_values(self, part: Part) -> None:
        sent, received = ([decode(raw) for raw in side] for side in (part.sent, part.received))
        self._usable = not any(f.nan or f.posinf or f.masked for f in (*sent, *received))
        for side, found in enumerate((sent, received)):
            self._squares[side] += sum(each.norm * each.norm for each in found)
        if part.form.pattern in ("all_reduce", "reduce"):
            if not self._sketches:
                self._sketches, self._norms = [0.0] * len(sent), [0.0] * len(sent)
            self._usable &= len(sent) == len(self._sketches)
            for index, each in enumerate(sent if self._usable else ()):
                self._usable &= np.size(self._sketches[index]) in (1, len(each.sketch))
                if self._usable:
                    self._sketches[index] = self._sketches[index] + each.sketch
                    self._norms[index] += each.norm

    def wrong_result(self, members: int) -> tuple[Where, str] | None:
        """`members` are the ranks of the group."""
        if len(self.forms) > 1 or not self._results:
            return None
        camps = {camp.mask: camp.first for camp in self._results.values()}
        pattern = next(iter(self.forms)).pattern
        is_whole = self._usable and self.present == members
        if is_whole and self._sketches:
            for mask, part in camps.items():
                if error := self._error_of_sum(part):
                    reason = (
                        f"on {named(mask)}, the result is {error:.1e} off the sum of what was sent"
                    )
                    return part.where, reason
        if pattern in _SAME_FOR_ALL and len(camps) > 1:
            odd, usual = odd_and_usual(camps)
            if pattern == "broadcast" and camps[odd].sent:
                odd, usual = usual, odd
            if _are_apart(camps[odd], camps[usual], members.bit_count()):
                return camps[odd].where, f"{named(odd)} got another result than {named(usual)}"
        sent, received = self._squares
        received /= members.bit_count() if pattern == "all_gather" else 1
        if (
            is_whole
            and pattern in _MOVING
            and not math.isclose(sent, received, rel_tol=100 * FLOOR)
        ):
            norms = f"{math.sqrt(received):.6g}, and what was sent {math.sqrt(sent):.6g}"
            return next(iter(camps.values())).where, f"what was received has the norm {norms}"
        return None

    def _error_of_sum(self, part: Part) -> float:
        """0 within rounding. A hook may scale the result unseen, so only its direction counts."""
        for raw, total, norms in zip(part.received, self._sketches, self._norms, strict=False):
            result = decode(raw).sketch
            if not part.roundoff or np.shape(total) != result.shape or not 1e-30 < norms < 1e30:
                continue
            factor = float(result @ total / (result @ result)) if result.any() else 0.0
            error = float(np.linalg.norm(total - factor * result))
            allowed = SAFETY * (part.roundoff * math.sqrt(self.present.bit_count()) + FLOOR) * norms
            # Ranks may be so small in fp16 that all of them are subnormal.
            if error > allowed + (part.roundoff == 2.0**-11) * 1e-3:
                return error / float(np.linalg.norm(total))
        return 0.0


def _are_apart(a: Part, b: Part, ranks: int) -> bool:
    if a.form.pattern != "all_reduce" or not a.roundoff:
        return True
    pairs = ((decode(x), decode(y)) for x, y in zip(a.received, b.received, strict=False))
    limit = SAFETY * a.roundoff * math.sqrt(ranks) + FLOOR  # ranks may add in different orders
    return any(x.hash != y.hash and relative_distance(x, y) > limit for x, y in pairs)
