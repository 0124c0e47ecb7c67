"""Finds the true place of kernels that come from code which the compiler shares.

All uses of a function such as `+` or `ops.gelu` get the scope and the stack of its first use.
MindSpore's debug level would keep them apart, but makes a training update BatchNorm twice.
"""

from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

from trainprobe.formats.mindspore.dumped import stem_of
from trainprobe.formats.mindspore.ir import Frame, Node, Parameter, resolve

Cell = tuple[str, str]  # its attribute, which may pass through a list, and its class
_Item = TypeVar("_Item")


class Site(Protocol):
    cells: list[Cell]
    frames: list[Frame]


def common(*lists: list[_Item]) -> list[_Item]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return [column[0] for column in columns]


def later_uses(nodes: Sequence[Node]) -> set[Node]:
    first: dict[Hashable, Node] = {}
    return {
        node
        for node in nodes
        if first.setdefault((stem_of(node.name), *node.comments), node) is not node and node.frames
        if not _reads_weight(node)
    }


def relocate(forward: Sequence[tuple[Node, Site]]) -> None:
    """In a repeated block, as in the block before. Elsewhere, where its neighbours' calls meet."""
    moved = later_uses([node for node, _ in forward])
    moved |= _move_new_branches([each for each in forward if each[0] not in moved])
    following: list[Site | None] = [None]  # the next whose place is its own, from the end
    for node, site in reversed(forward):
        following.append(site if node not in moved and _has_place(node) else following[-1])
    seen: dict[Hashable, tuple[Site, Site]] = {}
    previous: tuple[Node, Site] | None = None
    for position, (node, site) in enumerate(forward):
        after = following[len(forward) - position - 1]
        if previous is not None:
            before, key = previous[1], (*_role(*previous), node.operator)
            if node in moved and not (key in seen and _copy(site, before, *seen[key])):
                site.cells = common(before.cells, after.cells if after else [])
                site.frames = common(before.frames, after.frames if after else [])
            elif node not in moved and not node.name.startswith("Default/"):
                site.cells = _cells_by_stack(site, [before, *filter(None, [after])])
            seen.setdefault(key, (before, site))
        previous = (node, site) if node.frames or previous is None else previous


def _move_new_branches(forward: Sequence[tuple[Node, Site]]) -> set[Node]:
    """A branch that only a later use takes seems to return to the Cell of the first.

    Returns those for which no other Cell was found.
    """
    entered: dict[tuple[Cell, ...], tuple[Node, Site] | None] = {}  # each with the kernel before
    latest, lost = None, set()
    for node, site in (each for each in forward if _has_place(each[0])):
        claimed = tuple(site.cells)
        is_inside = latest is None or tuple(latest[1].cells[: len(claimed)]) == claimed
        if latest is None or is_inside or claimed not in entered or _reads_weight(node):
            entered.setdefault(claimed, latest)
            latest = node, site
        else:
            first = entered[claimed]
            is_alike = first is not None and _role(*first) == _role(*latest)
            if not (first and is_alike and _copy(site, latest[1], first[1], site)):
                lost.add(node)
    return lost


def _has_place(node: Node) -> bool:
    return bool(node.frames) and node.name.startswith("Default/")


def _reads_weight(node: Node) -> bool:
    """Such a kernel is of that weight's Cell."""
    return any(isinstance(x, Parameter) and x.is_weight for x in map(resolve, node.operands))


def _role(node: Node, site: Site) -> tuple[Hashable, ...]:
    """Equal for the same kernel of two blocks."""
    own = [frame for frame in site.frames if not frame.is_of_framework]
    return node.operator, *(kind for _, kind in site.cells), *own[-1:], *site.frames[-1:]


def _copy(site: Site, before: Site, its_before: Site, model: Site) -> bool:
    depth = len(common(its_before.cells, model.cells))
    if model.cells[depth:] and before.cells[:depth] == model.cells[:depth]:
        return False  # that would be the very Cell of the first use
    calls = len(common(its_before.frames, model.frames))
    kept = max(len(before.frames) - len(its_before.frames) + calls, 0)
    site.cells = before.cells[:depth] + model.cells[depth:]
    site.frames = before.frames[:kept] + model.frames[calls:]
    return True


def _cells_by_stack(site: Site, neighbours: list[Site]) -> list[Cell]:
    """For a kernel that the compiler has put in another's place, with a stack but no scope."""
    nearest = max(neighbours, key=lambda each: len(common(each.frames, site.frames)))
    apart = nearest.frames[len(common(nearest.frames, site.frames)) + 1 :]
    left = sum(frame.function == "construct" for frame in apart)
    return nearest.cells[: max(len(nearest.cells) - left, 0)]
