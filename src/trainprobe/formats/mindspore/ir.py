"""Reads MindSpore's IR text: each node's name, operands and call stack."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainprobe.formats.guards import MAX_NAME
from trainprobe.formats.text import read_text
from trainprobe.store.redaction import redact_line

_LARGEST = 1 << 31
_PARAMETER = re.compile(r"(%para\d+_(\S+)): (<Ref\[)?")
_NODE = re.compile(r"  (?:(%\d+)\([^ ]*\) = )?(?:PrimFunc_)?([^\s(#:]{1,256})\(")
_NAME = re.compile(r"# (?:Fullname with scope|fullname_with_scope): \((.*)\)")
_FRAME = re.compile(r"# In file (.+?):(\d{1,9})(~\d+)?(?:, \d+~\d+|\(\d+\))?/(.*)/$")
_FRAMEWORK = re.compile(
    r"[/\\]mindspore[/\\](nn|ops|mint|common|_extends|train|parallel|numpy|amp|graph|boost|scipy)\b"
)
_REMARK = "/<~~"
_ID = re.compile(r'\b(forward_)?unique_id: "(\d+)"')
_DEFINITION = re.compile(r"(?:async )?def (\w+)\(")
_MARKS = re.compile(r'"[^"]*"|[()\[\]{},]')
_INDEX = re.compile(r"I(?:32|64)\((\d{1,9})\)")
# These only hand on their first operand, or order effects.
_PASSING = ("Load", "Depend", "Return")
_TUPLES = ("MakeTuple", "MakeList", "make_list")
_NOT_KERNELS = (*_PASSING, *_TUPLES, "TupleGetItem", "UpdateState")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str

    @property
    def is_of_framework(self) -> bool:
        return bool(_FRAMEWORK.search(self.file))


@dataclass(eq=False)
class Parameter:
    name: str
    is_weight: bool


@dataclass(eq=False)
class Node:
    index: int
    operator: str
    operands: "list[Node | Parameter | str]"  # text is a constant
    name: str = ""
    frames: list[Frame] = field(default_factory=list)  # outermost first
    comments: list[str] = field(default_factory=list)  # the stack as it was written
    identity: str = ""
    forward_identity: str = ""
    passed: "Node | Parameter | str | None" = None  # what a chain of Load and Depend hands on

    @property
    def is_kernel(self) -> bool:
        return self.operator not in _NOT_KERNELS


# One tensor: a node's output, a parameter of the graph, or a constant.
Operand = tuple[Node, int] | Parameter | str


@dataclass
class Ir:
    parameters: list[Parameter] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    subgraphs: int = 0

    @property
    def is_whole(self) -> bool:
        return bool(self.nodes) and self.nodes[-1].operator == "Return"

    def results(self) -> list[Operand]:
        return list(_leaves(self.nodes[-1])) if self.is_whole else []


def read_ir(path: Path) -> Ir:
    """Lines of no known form are passed over: the text differs between versions."""
    ir, known = Ir(), dict[str, Node | Parameter]()
    node, function, has_stack = None, "", False
    for line in _whole_lines(read_text(path, _LARGEST)):
        text = line.strip()
        if line.startswith("subgraph @"):
            ir.subgraphs += 1
        elif match := _PARAMETER.match(line):
            known[match[1]] = parameter = Parameter(match[2], bool(match[3]))
            ir.parameters.append(parameter)
        elif match := _NODE.match(line):
            texts = _split(line, match.end())
            for each in texts:  # the body of a branch or a loop does not declare its own
                if each.startswith("%para") and each not in known:
                    known[each] = Parameter(each.partition("_")[2], False)
            operands = [known.get(each, each) for each in texts]
            node, function, has_stack = Node(len(ir.nodes), match[2], operands), "", False
            for is_forward, number in _ID.findall(line):
                setattr(node, "forward_identity" if is_forward else "identity", number)
            if node.operator in _PASSING and operands:
                node.passed = getattr(operands[0], "passed", None) or operands[0]
            known[match[1] or ""] = node
            ir.nodes.append(node)
        elif node is None:
            continue
        elif match := _NAME.match(text):
            node.name = match[1][:MAX_NAME]
        elif text.startswith("# Corresponding"):
            node.comments.append(text[2:])
            has_stack = bool(node.frames)  # a fused node has several candidates
        elif text.endswith("/") and (match := _FRAME.match(text)):
            node.comments.append(text[2:-1])
            source = match[4].partition(_REMARK)[0].strip()
            defined = _DEFINITION.match(source)
            if match[3] and (defined or source.startswith("@")):
                function = defined[1] if defined else ""
            elif not has_stack:
                frame = Frame(match[1], int(match[2]), function, redact_line(source))
                node.frames += [frame] * (node.frames[-1:] != [frame])
    return ir


def resolve(operand: Node | Parameter | str) -> Operand:
    """Looks through the nodes that compute nothing."""
    picked: list[int] = []
    while isinstance(operand, Node):
        operands = operand.operands
        index = _INDEX.fullmatch(operands[1]) if operands[1:] and type(operands[1]) is str else None
        if operand.passed is not None:
            operand = operand.passed
        elif operand.operator == "TupleGetItem" and index:
            picked.append(int(index[1]))
            operand = operands[0]
        elif operand.operator in _TUPLES and picked and picked[-1] < len(operands):
            operand = operands[picked.pop()]
        else:
            return operand, picked[-1] if picked else 0
    return operand


def _leaves(node: Node) -> Iterator[Operand]:
    waiting: list[Node | Parameter | str] = [node]
    seen = set[Node]()
    while waiting:
        found = resolve(waiting.pop())
        if not (isinstance(found, tuple) and found[0].operator in _TUPLES):
            yield found
        elif found[0] not in seen:
            seen.add(found[0])
            waiting += found[0].operands[::-1]


def _whole_lines(text: str) -> list[str]:
    """A constant tensor is printed over several lines."""
    return re.sub(r"\n(?= *(?:\[|\.\.\.|-?\d))", " ", text).split("\n")


def _split(line: str, start: int) -> list[str]:
    operands, depth = [], 0
    for mark in _MARKS.finditer(line, start):
        if not depth and mark[0] in ",)":
            operands.append(line[start : mark.start()].strip())
            start = mark.end()
            if mark[0] == ")":
                break
        elif len(mark[0]) == 1 and mark[0] != ",":
            depth += 1 if mark[0] in "([{" else -1
    return [operand for operand in operands if operand]
