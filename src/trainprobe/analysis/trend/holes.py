"""Tells a layer that was left out by mistake from those that people freeze on purpose."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_NUMBER = re.compile(r"\d+")
_BLOCK = re.compile(r"(.*?(?:^|\.)\d+)\.")


def holes(names: Sequence[str], learns: Sequence[bool]) -> list[int]:
    """The places of idle matrices amid like-named ones that learn. `names` has the model's order.

    On purpose, people freeze whole blocks, one kind of layer in every block, or all up to a point.
    """
    learning = [place for place, flag in enumerate(learns) if flag]
    if 2 * len(learning) <= len(names):
        return []
    siblings = defaultdict(list)
    for place in learning:
        siblings[_NUMBER.sub("#", names[place])].append(place)
    blocks = {_block(names[place]) for place in learning}

    def is_hole(place: int) -> bool:
        like = siblings.get(_NUMBER.sub("#", names[place]))
        if not like:
            return False
        around = learning if _block(names[place]) in blocks else like
        return around[0] < place < around[-1]

    return [place for place, flag in enumerate(learns) if not flag and is_hole(place)]


def is_chosen_part(names: Sequence[str], learns: Sequence[bool], sizes: Sequence[int]) -> bool:
    """Whether an optimizer that updates only these was meant to. `names` has the model's order.

    On purpose, people train a small part, all from some point on, or the same kinds of layer in
    every block. A layer that is forgotten lies amid the others or, like a new head, after them.
    """
    learning = [place for place, flag in enumerate(learns) if flag]
    if not learning:
        return False
    if 2 * len(learning) < len(names) and 2 * sum(sizes[n] for n in learning) < sum(sizes):
        return True
    kinds = [_NUMBER.sub("#", name) for name in names]
    counts, learning_kinds = Counter(kinds), {kinds[place] for place in learning}
    return all(
        place < learning[0] or (kinds[place] not in learning_kinds and counts[kinds[place]] > 1)
        for place, flag in enumerate(learns)
        if not flag
    )


def _block(name: str) -> str:
    match = _BLOCK.match(name)
    return match[1] if match else name
