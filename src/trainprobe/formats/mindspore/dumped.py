"""The tensors of one graph's iteration, from their files' names, gathered into kernels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trainprobe.formats.mindspore.ir import Ir, Node
from trainprobe.formats.text import encodable

_FILE = re.compile(
    r"([^.]+)\.(.+)\.\d+\.\d+\.(\d{1,20})\.(input|output)\.(\d{1,6})\.[^.]+(?:\.([^.]+))?\.npy"
)
_NUMBERED = re.compile(r"(.*)-op(\d{1,9})")
_OLD_TYPES = {"float": "float32", "half": "float16", "double": "float64"}
PARAMETER = "Parameter"


@dataclass(eq=False)
class Dumped:
    """One input or output. `file` or `fingerprint` has its contents."""

    operator: str
    kernel: str
    time: int
    is_output: bool
    slot: int
    dtype: str
    file: Path | None = None
    shape: tuple[int, ...] = ()
    fingerprint: bytes = b""
    number: float | None = None  # the value of one that has no dimensions


@dataclass(eq=False)
class Kernel:
    """One execution."""

    operator: str
    name: str
    time: int
    inputs: dict[int, Dumped] = field(default_factory=dict)
    outputs: dict[int, Dumped] = field(default_factory=dict)
    node: Node | None = None


def parse_file_name(path: Path, name: str) -> Dumped | None:
    match = _FILE.fullmatch(name)
    if not match:
        return None
    operator, kernel, time, side, slot, dtype = match.groups("")
    kernel = encodable(kernel)
    return Dumped(operator, kernel, int(time), side == "output", int(slot), type_name(dtype), path)


def type_name(given: str) -> str:
    short = given.lower().removeprefix("dt_").rstrip("_")
    return _OLD_TYPES.get(short, short)


def flat_name(name: str) -> str:
    """As files have it."""
    return re.sub(r"[/.]", "_", name)


def gather(tensors: Iterable[Dumped]) -> list[Kernel]:
    """In order of time. A kernel in a loop runs again where one of its slots comes again."""
    kernels, latest = list[Kernel](), dict[tuple[str, str], Kernel]()
    for tensor in sorted(tensors, key=lambda each: each.time):
        key = tensor.operator, flat_name(tensor.kernel)
        kernel = latest.get(key)
        if kernel is None or tensor.slot in _side(kernel, tensor):
            kernel = latest[key] = Kernel(*key, tensor.time)
            kernels.append(kernel)
        _side(kernel, tensor)[tensor.slot] = tensor
    return kernels


def executions(kernels: list[Kernel]) -> list[list[Kernel]]:
    """A loop's body is a graph that runs several times in one iteration, between other graphs."""
    found, seen = [list[Kernel]()], set[str]()
    for kernel in kernels:
        if kernel.name in seen and kernel.operator != PARAMETER:
            found.append([])
            seen = set()
        found[-1].append(kernel)
        seen.add(kernel.name)
    return found


def find_nodes(names: Iterable[str], ir: Ir, taken: Counter[str]) -> dict[str, Node]:
    """The node of each flat name.

    Kernels are numbered again after a dump's own IR is written: for each scope and operator,
    in the order of that IR, after the numbers that earlier graphs have `taken`.
    """
    nodes: dict[str, list[Node]] = defaultdict(list)
    for node in ir.nodes:
        nodes[stem_of(flat_name(node.name))].append(node)
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            numbered[match[1]][int(match[2])] = name
    found: dict[str, Node] = {}
    for stem, by_number in numbered.items():
        alike, first = nodes.get(stem, []), taken[stem]
        if len(by_number) == len(alike):
            found |= {by_number[n]: node for n, node in zip(sorted(by_number), alike, strict=True)}
        elif first <= min(by_number) and max(by_number) < first + len(alike):
            found |= {name: alike[number - first] for number, name in by_number.items()}
        else:  # numbered in some other way, so only the very name can tell
            exact = {flat_name(node.name): node for node in alike}
            found |= {name: exact[name] for name in by_number.values() if name in exact}
    return found


def kernel_counts(graphs: Iterable[Ir]) -> Counter[str]:
    return Counter(stem_of(flat_name(node.name)) for ir in graphs for node in ir.nodes)


def stem_of(name: str) -> str:
    match = _NUMBERED.fullmatch(name)
    return match[1] if match else name


def _side(kernel: Kernel, tensor: Dumped) -> dict[int, Dumped]:
    return kernel.outputs if tensor.is_output else kernel.inputs
