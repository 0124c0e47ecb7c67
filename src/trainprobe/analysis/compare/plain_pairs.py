"""The short way for most pairs of operator calls: same code, known inputs, a tiny difference.

It decides nothing that `operator_pairs.py` would decide otherwise, and leaves all else to it.
"""

from collections import defaultdict

from trainprobe.analysis.compare.angles import LOST_ANGLE
from trainprobe.analysis.compare.differences import EQUAL, Difference
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.graph.dataflow import Element
from trainprobe.numerics.distance import FLOOR, plain_distances
from trainprobe.numerics.fingerprint import is_plain
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.records import NONE

_BATCH = 4096
_LARGEST_INPUT = LINEAR_LIMIT / 2
_SPECIAL = ("ones_like", "_local_scalar_dense")


def is_plainly_rounding(error: float, least_in: float, theirs: Element, ours: Element) -> bool:
    """Below what every rule allows, so that none need be worked out."""
    if not (ours.is_float and error <= LOST_ANGLE):
        return False
    return (
        error <= least_in
        or error <= FLOOR
        or error <= SAFETY * ours.roundoff
        or error <= SAFETY * theirs.roundoff
    )


class PlainPairs:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._reference, self._suspect = inquiry.graphs
        self._applies = inquiry.scale == 1 and not inquiry.needs_bounds
        self._distances: dict[tuple[int, int], tuple[float, float]] = {}
        self._measured_until = 0

    def agrees(self, left: int, right: int) -> bool:
        """True once the pair is judged. False: nothing has been concluded about its results."""
        inquiry, reference, suspect = self._inquiry, self._reference, self._suspect
        theirs, ours = reference.roles[left], suspect.roles[right]
        if not self._applies or theirs.settings != ours.settings or ours.name in _SPECIAL:
            return False
        first, second = reference.calls[left], suspect.calls[right]
        if len(ours.lanes) != 1 or theirs.read != ours.read or not second.outputs:
            return False
        if len(theirs.lanes) != 1 or len(first.outputs) != len(second.outputs):
            return False
        their_hashes, our_hashes = reference.hashes, suspect.hashes
        their_elements, our_elements = reference.elements, suspect.elements
        least, settled = LINEAR_LIMIT if ours.read else 0.0, []
        for slot in ours.read:
            a, b = first.inputs[slot], second.inputs[slot]
            x, y = their_hashes[a], our_hashes[b]
            same = x == y and x and their_elements[a].size == our_elements[b].size
            known = EQUAL if same else inquiry.pairs.get((x, y))
            if known is None or known.leads or known.tipped or known.actual >= _LARGEST_INPUT:
                return False
            if known.actual < least:
                least = known.actual
            settled.append((a, b, known))
        if right >= self._measured_until:
            self._measure_from(right)
        results = []
        for slot, b in enumerate(second.outputs):
            a = first.outputs[slot]
            if (
                their_elements[a].size != our_elements[b].size
                or reference.is_garbage(a)
                or suspect.is_garbage(b)
            ):
                return False
            if their_hashes[a] == our_hashes[b] != b"":
                settled.append((a, b, EQUAL))
                continue
            error, norm = self._distances.get((a, b), (1.0, 0.0))
            if not is_plainly_rounding(error, least, their_elements[a], our_elements[b]):
                return False
            results.append((a, b, Difference(error, error, norm=norm)))
        for a, b, found in results:
            inquiry.pairs[their_hashes[a], our_hashes[b]] = found
            inquiry.rounded |= found.actual > 0
            inquiry.expectations.scopes.absorb(second.scope, found)
            if inquiry.has_dump:
                inquiry.expectations.ambient.note(found.actual, second.phase)
        their_side, our_side = inquiry.reference, inquiry.suspect
        for a, b, found in settled + results:
            if not (their_side.compared[a] and our_side.compared[b]):
                their_side.settle(a, found)
                our_side.settle(b, found)
        inquiry.coverage.compared += 1
        inquiry.agreeing += 1
        return True

    def _measure_from(self, start: int) -> None:
        """The distances between the results of the next pairs, all at once."""
        reference, suspect = self._reference, self._suspect
        partner = self._inquiry.alignment.suspect.partner
        self._measured_until = min(start + _BATCH, len(partner))
        groups: dict[int, list[tuple[int, int, bytes, bytes]]] = defaultdict(list)
        for index in range(start, self._measured_until):
            if (other := partner[index]) != NONE and (results := suspect.calls[index].outputs):
                for a, b in zip(reference.calls[other].outputs, results):  # noqa: B905
                    if reference.hashes[a] != suspect.hashes[b]:
                        x, y = reference.values[a].fingerprint, suspect.values[b].fingerprint
                        # Its length and the bytes after its hash say whether one is plain.
                        if len(x) == len(y) and x[8:12] == y[8:12] and is_plain(x):
                            groups[len(x)].append((a, b, x, y))
        self._distances = {}
        for group in groups.values():
            lefts, rights, theirs, ours = zip(*group, strict=True)
            measured = zip(*plain_distances(theirs, ours), strict=True)
            self._distances.update(zip(zip(lefts, rights, strict=True), measured, strict=True))
