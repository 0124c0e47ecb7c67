"""Puts each kernel into its phase and its Cell, and finds a backward kernel's forward one."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter

from trainprobe.formats.mindspore.dumped import Kernel
from trainprobe.formats.mindspore.ir import Frame, Ir, Node, Operand, resolve
from trainprobe.formats.mindspore.shared_code import Cell, common, relocate
from trainprobe.schema.records import Phase

_FLAT_CELL = re.compile(r"(\w+?)-([A-Za-z][^\W_]*)_")
_INDEX = attrgetter("index")
_CONTAINERS = ("CellList", "CellDict")  # in a scope, but never called
_UPDATE = re.compile(
    r"(Sparse|Fused\w*?)?(Apply[A-Z]\w*|Adam\w*|AdaFactor\w*|SGD|Lamb)|Assign(Add|Sub)?"
)


@dataclass(eq=False)
class Placed:
    phase: Phase
    cells: list[Cell]
    operands: list[Operand] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    forward: Node | None = None


def is_update(operator: str) -> bool:
    """Such a kernel writes to its first operands, and its own outputs mean nothing."""
    return bool(_UPDATE.fullmatch(operator)) and operator != "ApplyRotaryPosEmb"


def place_by_name(kernel: Kernel) -> Placed:
    cells = _merged(_FLAT_CELL.findall(kernel.name.partition("Default_")[2]))
    phase = Phase.BACKWARD if kernel.name.startswith("Gradients_") else Phase.FORWARD
    return Placed(Phase.OPTIMIZER if _updates(kernel.operator, cells) else phase, cells)


def place_nodes(ir: Ir) -> dict[Node, Placed]:
    placed: dict[Node, Placed] = {}
    for node in filter(lambda each: each.is_kernel, ir.nodes):
        operands = [resolve(operand) for operand in node.operands]
        phase = _phase(node, _makers(operands, placed))
        placed[node] = Placed(phase, _cells(node), operands, node.frames)
    forward = [(node, own) for node, own in placed.items() if own.phase == Phase.FORWARD]
    relocate(forward)
    copies = _Copies(forward)
    for node, own in placed.items():
        if own.phase == Phase.BACKWARD:
            later = [each for each in _makers(own.operands, placed) if each.phase == Phase.BACKWARD]
            own.forward = copies.forward_of(node.forward_identity, own, later)
            if own.forward:
                model = placed[own.forward]
                own.cells = model.cells
                own.frames = model.frames if own.forward.frames else own.frames
            elif later:  # such as the sum of two gradients, which belongs where they meet
                own.cells = common(*(each.cells for each in later))
                own.frames = own.frames or common(*(each.frames for each in later))
    return placed


def _makers(operands: list[Operand], placed: dict[Node, Placed]) -> list[Placed]:
    return [placed[x[0]] for x in operands if isinstance(x, tuple) and x[0] in placed]


def _cells(node: Node) -> list[Cell]:
    scopes = (scope.rpartition("-") for scope in node.name.split("/")[:-1])
    return _merged([(name, class_name) for name, _, class_name in scopes if name and class_name])


def _merged(cells: list[Cell]) -> list[Cell]:
    merged, prefix = [], ""
    for name, class_name in cells:
        if class_name in _CONTAINERS:
            prefix += f"{name}."
        else:
            merged.append((prefix + name, class_name))
            prefix = ""
    return merged


def _updates(operator: str, cells: list[Cell]) -> bool:
    in_optimizer = any(name == "optimizer" for name, _ in cells)
    return in_optimizer or (is_update(operator) and not operator.startswith("Assign"))


def _phase(node: Node, makers: list[Placed]) -> Phase:
    """Never earlier than that of an operand, so that sorting by phase keeps the dataflow."""
    latest = max((each.phase for each in makers), default=Phase.FORWARD)
    is_marked = node.forward_identity or any("forward node" in text for text in node.comments)
    if node.name.startswith("Gradients/") or is_marked:
        return max(latest, Phase.BACKWARD)
    is_after = latest == Phase.BACKWARD and node.name.startswith("Default/")
    return Phase.OPTIMIZER if is_after or _updates(node.operator, _cells(node)) else latest


class _Copies:
    """Copies of shared code have one identity. A gradient reads what its own copy read or made."""

    def __init__(self, forward: list[tuple[Node, Placed]]) -> None:
        self._all: dict[str, list[Node]] = defaultdict(list)
        self._readers: dict[tuple[str, Operand], Node] = {}  # the first of each tensor
        self._forward = {node for node, _ in forward}
        for node, own in forward:
            self._all[node.identity].append(node)
            for operand in own.operands:
                self._readers.setdefault((node.identity, operand), node)

    def forward_of(self, identity: str, own: Placed, later: list[Placed]) -> Node | None:
        if not (identity and (copies := self._all.get(identity))):
            return None
        tensors = [each for each in own.operands if isinstance(each, tuple)]
        found = [node for node, _ in tensors if node in self._forward and node.identity == identity]
        found += filter(None, (self._readers.get((identity, each)) for each in tensors))
        if found:
            return min(found, key=_INDEX)
        limit = min((each.forward.index for each in later if each.forward), default=math.inf)
        return copies[bisect_right(copies, limit, key=_INDEX) - 1]  # the last, if none is earlier
