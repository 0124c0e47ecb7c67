"""Finds the function behind an API's name, among PyTorch's tensor operators and nowhere else."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from trainprobe.replay import standards
from trainprobe.replay.invocation import CannotRunError

_OPERATORS = re.compile(
    r"__[ri]?(add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)__"
    r"|__(eq|ne|lt|le|gt|ge|neg|pos|abs|invert|getitem|setitem)__"
)
_OVER_LISTS = re.compile(r"_foreach_[a-z0-9_]+")  # as in clip_grad_norm_
_CASTS = frozenset("float double half bfloat16 long int short char byte bool".split())
# Registered operators that touch files, raw memory or the state of the process.
_NOT_ARITHMETIC = re.compile(
    r"^_|file|save|load|print|dump|system|exec|seed|storage|pin_memory|record_stream|^set(_|$)"
    r"|^(backward|retain_grad|requires_grad_|resize_|resize_as_)$"
)
_SPACES: dict[str, Any] = {
    "Torch": torch,
    "Torch.linalg": torch.linalg,
    "Torch.fft": torch.fft,
    "Torch.special": torch.special,
    "VF": torch,
    "Functional": torch.nn.functional,
    "Tensor": torch.Tensor,
}


class _CommunicatesError(CannotRunError):
    result = "exempt"


def find_api(api: str) -> Callable[..., Any]:
    prefix, _, name = api.rpartition(".")
    if prefix == "Distributed":
        raise _CommunicatesError(standards.COMMUNICATES)
    is_plain = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not _NOT_ARITHMETIC.search(name)
    found = None
    if prefix == "Tensor" and (_OPERATORS.fullmatch(name) or name in _CASTS):
        found = getattr(torch.Tensor, name, None)
    elif prefix == "Torch" and _OVER_LISTS.fullmatch(name) and _registered("aten", name):
        found = getattr(torch, name, None)
    elif is_plain and prefix in ("NPU", "Aten"):
        if (found := _registered(prefix.lower(), name)) is None and prefix == "NPU":
            raise CannotRunError("it needs torch_npu, which is not here")
    elif is_plain and prefix in _SPACES:
        operator = "_".join([*prefix.split(".")[1:], name])
        if _registered("aten", operator) or name in _composite(prefix):
            found = getattr(_SPACES[prefix], name, None)
        elif prefix == "Torch" and _registered("aten", f"linalg_{name}"):
            found = getattr(torch.linalg, name, None)  # dumps leave `linalg` out of the name
    if not callable(found) or isinstance(found, type):
        raise CannotRunError("it is not among PyTorch's tensor operators and functions")
    return found  # type: ignore[no-any-return]


def _registered(namespace: str, name: str) -> Any:
    found = getattr(getattr(torch.ops, namespace), name, None)
    return found if hasattr(found, "overloads") else None


@cache
def _composite(prefix: str) -> frozenset[str]:
    """Functions that are written in Python over the operators."""
    if prefix == "Torch":
        return frozenset(torch.functional.__all__)
    if prefix != "Functional":
        return frozenset()
    listed = torch.overrides.get_overridable_functions()[torch.nn.functional]
    return frozenset({*(function.__name__ for function in listed), "logsigmoid"})
