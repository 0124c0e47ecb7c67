"""Which functions count as APIs. They are found by rule, whatever the release of MindSpore."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import mindspore as ms
from mindspore import mint, ops
from mindspore.communication import comm_func
from mindspore.mint import distributed

from trainprobe.compat.dumping.apis import COLLECTIVES, Api

# Questions about a tensor, copies, and tensors that are new or random.
_UNRECORDED = re.compile(
    r"(is|get|set|from|make|new|jit|coo|csr)_.*|.*_(like|op|impl|func|ext)|empty|zeros|ones|item"
    r"|rand(n|int|perm)?|shape.?|dyn_shape|size|rank|numel|dtype|clone|deepcopy|view|contiguous"
    r"|depend|partial|constexpr|print_|stop_gradient|.*(scalar|tuple|list|sequence|tensor_to).*"
)
_OPERATORS = [
    f"__{form}{name}__"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor".split()
    for form in ("", "r", "i")
] + [f"__{name}__" for name in "lt le gt ge neg setitem".split()]
_CASTS = "to float double half bfloat16 long int short bool byte".split()
_HOMES = re.compile(r"mindspore\.ops\.(auto_generate|function\.(array|clip|linalg|math|nn)_func)")


@functools.cache
def apis() -> tuple[Api, ...]:
    """Call it only while nothing is patched."""
    of_ops = [name for name, f in _functions(ops) if _HOMES.match(f.__module__ or "")]
    of_mint, layers = ([name for name, _ in _functions(m)] for m in (mint, mint.nn.functional))
    methods = [name + end for name in (*of_ops, *of_mint) for end in ("", "_")]
    return (
        *_named(ms.Tensor, "Tensor", [*methods, *_OPERATORS, *_CASTS]),
        *_named(ops, "Functional", of_ops),
        *_named(mint, "Mint", of_mint),
        *_named(mint.nn.functional, "MintFunctional", layers),
        *_named(comm_func, "Distributed", COLLECTIVES),
        *_named(distributed, "MintDistributed", COLLECTIVES),
    )


def _functions(module: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if inspect.isfunction(value) and name[0] != "_" and not _UNRECORDED.fullmatch(name):
            yield name, value


def _named(owner: Any, prefix: str, names: Iterable[str]) -> Iterator[Api]:
    for name in dict.fromkeys(names):
        value = inspect.getattr_static(owner, name, None)
        if inspect.isfunction(value) or type(value).__name__ == "method_descriptor":
            yield Api(owner, name, f"{prefix}.{name}")
