"""MindSpore's kernels under the names of their `aten` counterparts, so that one engine reads both.

A Signature has the counterpart as its name and the kernel as its overload.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from trainprobe.operators.entry import Op
from trainprobe.operators.table import TABLE
from trainprobe.schema.records import COLLECTIVE, RANDOM, VIEW

SCRATCH = "_"  # a result that may be uninitialised

_WRITES_FIRST = re.compile(r"Inplace|Apply|SparseApply|FusedSparse|Scatter(Nd)?(Add|Sub|Update)$")
_DRAWS = re.compile(r"Rand|Normal$|Normal[FT]|Uniform|Bernoulli|Multinomial|Dropout(?!Grad)")
_ATTRIBUTES = {"op": "reduce_op", "sr_tag": "tag", "p": "ord", "axis": "dim"}
_ATTRIBUTES |= dict.fromkeys(("root_rank", "dest_rank", "src_rank"), "peer")
# Arguments that kernels take as numbers, with PyTorch's word for each.
CODES: dict[str, Sequence[Any]] = {
    "reduction": (2, 1, 0),  # MindSpore counts sum, mean, none
    "approximate": ("none", "tanh"),
}


class Operator(NamedTuple):
    kernel: str
    name: str  # "aten.add", or "mindspore.Kernel" where there is no counterpart
    parameters: tuple[str, ...] = ()  # in the kernel's order; further ones are "input3" and so on
    implied: Mapping[str, str] = {}
    results: tuple[str, ...] = ()  # none: "out", or "out0" and so on
    traits: int = 0
    written: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()

    def parameter(self, position: int) -> str:
        return self.parameters[position] if position < len(self.parameters) else f"input{position}"

    def result(self, position: int, count: int) -> str:
        if position < len(self.results):
            return self.results[position]
        return "out" if count == 1 else f"out{position}"

    def arguments(self, given: Sequence[Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        """By name, with tensors in the counterpart's order. `attributes` are a primitive's."""
        named = {self.parameter(position): value for position, value in enumerate(given)}
        for first in "grad_output", "weight" if self.name == "aten.embedding" else "":
            if first in named:
                named = {first: named[first], **named}
        for name, value in attributes.items():
            named.setdefault(_ATTRIBUTES.get(name, name), value)
        for name, meanings in CODES.items():
            if type(code := named.get(name)) is int and 0 <= code < len(meanings):
                named[name] = meanings[code]
        if self.name == "aten.dropout" and isinstance(named.get("keep_prob"), float):
            named["p"] = round(1 - named.pop("keep_prob"), 7)
        return {**named, **self.implied}


def _listed(kernel: str, op: Op, words: str) -> Operator:
    given, _, results = words.partition(">")
    marked = [word for word in given.split() if "=" not in word]
    unread = marked if op.traits & VIEW else [word for word in marked if word[-1] in "~?"]
    namespace = "c10d" if op.traits & COLLECTIVE else "aten"
    in_place = any(word[-1] in "!~" for word in marked[:1])
    return Operator(
        kernel,
        f"{namespace}.{op.name}" + "_" * in_place,
        tuple(word.rstrip("!~?") for word in marked),
        dict(word.split("=") for word in given.split() if "=" in word),
        tuple(results.split()),
        op.traits,
        frozenset(word[:-1] for word in marked if word[-1] in "!~"),
        frozenset(word.rstrip("~?") for word in unread),
    )


@cache
def operator_of(kernel: str) -> Operator:
    if kernel in TABLE.kernels:
        return _listed(kernel, *TABLE.kernels[kernel])
    traits = RANDOM * bool(_DRAWS.search(kernel)) | COLLECTIVE * ("Comm" in kernel)
    written = frozenset(["input0"] if _WRITES_FIRST.match(kernel) else ())
    return Operator(kernel, f"mindspore.{kernel}", traits=traits, written=written)


@cache
def gradient_of(kernel: str) -> tuple[str, str, dict[str, str]] | None:
    """Of a forward kernel's backward: its name, its gradient argument, and what else it reads."""
    if kernel not in TABLE.gradients:
        return None
    op, words = TABLE.gradients[kernel]
    gradient, *others = words.split()
    return f"aten.{op.name}", gradient, {w.split("=")[0]: w.split("=")[-1] for w in others}
