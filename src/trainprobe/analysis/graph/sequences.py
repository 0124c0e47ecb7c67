"""Aligns two sequences by ever looser descriptions of their items."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from rapidfuzz.distance import LCSseq, Levenshtein

Describe = Callable[[int], Hashable]
# The longest common subsequence takes a bit for each pair of items: 50 MB at this size.
_MAX_CELLS = 400_000_000


def align(
    left: Sequence[int], right: Sequence[int], passes: Sequence[tuple[Describe, Describe]]
) -> Iterator[tuple[int, int]]:
    """Each pass pairs items with equal descriptions, in the gaps that earlier ones left."""
    if not (left and right and passes):
        return
    codes: dict[Hashable, int] = {}
    a = [codes.setdefault(passes[0][0](item), len(codes)) for item in left]
    b = [codes.setdefault(passes[0][1](item), len(codes)) for item in right]
    done_left = done_right = 0
    for i, j, length in [*_common_blocks(a, b), (len(a), len(b), 0)]:
        yield from align(left[done_left:i], right[done_right:j], passes[1:])
        done_left, done_right = i + length, j + length
        yield from zip(left[i:done_left], right[j:done_right], strict=True)


def _common_blocks(a: list[int], b: list[int]) -> list[tuple[int, int, int]]:
    if a == b:
        return [(0, 0, len(a))]
    if set(a).isdisjoint(b):
        return []
    if len(a) * len(b) <= _MAX_CELLS:
        edits = LCSseq.opcodes(a, b)
    else:  # banded, so the cost follows the number of edits
        edits = Levenshtein.opcodes(a, b, score_hint=64)
    return [(e.src_start, e.dest_start, e.src_end - e.src_start) for e in edits if e.tag == "equal"]
