"""Which functions count as APIs. They are found by rule, whatever the release of PyTorch."""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from trainprobe.compat.dumping.apis import COLLECTIVES, Api
from trainprobe.compat.pytorch import internals

# What msprobe's dumps do not show: questions about a tensor, its memory and its place in
# autograd, copies, and tensors that are new or random.
_UNRECORDED = re.compile(
    r"(is|sym|new|q|to|from|get|set|can|has|autocast|fbgemm|mkldnn|miopen|cudnn)_.*|.*_like"
    r"|empty.*|rand(n|int|perm)?|zeros|ones|.*tensor|asarray|size|stride|dim|numel|storage_offset"
    r"|(dense|sparse)_dim|item|view|clone|contiguous|detach_?|backward|retain_grad|requires_grad_"
    r"|record_stream|pin_memory|(result|promote)_types?|resize.*|(c?col_|c?row_)?indices|values"
    r"|manual_seed|save|split_with_sizes_copy|(rename|refine_names|align).*|copy_|data|output_nr"
)
_OPERATORS = [
    f"__{form}{name}__"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
    for form in ("", "r", "i")
    if form + name != "rtruediv"  # it shows as reciprocal and __mul__
] + [f"__{name}__" for name in "eq ne lt le gt ge bool setitem".split()]
_CASTS = "float double half bfloat16 long int short bool byte char".split()


def apis(operator_namespaces: tuple[str, ...], version: int) -> list[Api]:
    found = list(_stock_apis())
    if version == 8:
        found += _named(torch, "Torch", ["ones_like"])
        found += _named(internals.recurrent_functions(), "VF", ["lstm"])
    if npu := sys.modules.get("torch_npu"):
        names = internals.operators_in("npu")
        found += _named(npu, "NPU", [name for name in names if name.startswith("npu_")])
    for namespace in operator_namespaces:
        names = internals.operators_in(namespace)
        found += _named(getattr(torch.ops, namespace), namespace, names)
    return found


@functools.cache
def _stock_apis() -> tuple[Api, ...]:
    operators = internals.operators_in("aten")
    public = [n for n in operators if not n.startswith("_") and not _UNRECORDED.fullmatch(n)]
    layers = [
        name
        for name, value in vars(functional).items()
        if not name.startswith("_") and name != "assert_int_or_pair"
        if name in operators
        or getattr(value, "__module__", "") in (functional.__name__, "torch._C._nn")
    ]
    linalg = [name.removeprefix("linalg_") for name in public if name.startswith("linalg_")]
    return (
        *_named(torch.Tensor, "Tensor", [*public, *_OPERATORS, *_CASTS]),
        *_named(torch, "Torch", [*public, "unique", "_foreach_norm"]),
        *_named(torch.linalg, "Torch", linalg),
        *_named(functional, "Functional", layers),
        *_named(torch.distributed, "Distributed", list(COLLECTIVES)),
    )


def _named(owner: Any, prefix: str, names: list[str]) -> Iterator[Api]:
    for name in dict.fromkeys(names):
        value = getattr(owner, name, None)
        if callable(value) and not isinstance(value, type):
            yield Api(owner, name, f"{prefix}.{name}")
