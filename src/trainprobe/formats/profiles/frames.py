"""Tells the program's own stack frames from those of PyTorch and other libraries."""

import os
import re
import sysconfig
from collections.abc import Iterable
from functools import cache, lru_cache

_FRAME = re.compile(r"(.+)\((\d+)\): (.*)")
_GENERATED = re.compile(r"(^|/)c[a-z0-9]{51}\.py$")  # by Inductor
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib/python[\d.]+)/")
# Nobody edits these to speed a training up. Libraries of models are not among them.
_LIBRARIES = (
    "torch torch_npu functorch triton trainprobe numpy pandas scipy PIL tqdm typing_extensions.py"
)


@cache
def _library_roots() -> set[str]:
    return {*_LIBRARIES.split(), *os.listdir(sysconfig.get_path("stdlib"))} - {"test"}


@lru_cache(1 << 16)
def own_frame(frame: str) -> str:
    """`file.py(12): function` without the folder of installed packages; empty for a library's."""
    match = _FRAME.fullmatch(frame := frame.strip()[:1000].replace("\\", "/"))
    if not match or frame.startswith(("<frozen", "<string>", "<eval_with_key>")):
        return ""
    if _GENERATED.search(match[1]):
        return ""
    if installed := _INSTALLED.match(match[1]):
        frame = frame[installed.end() :]
    is_ours = "/src/trainprobe/" in frame  # where it is installed from a clone
    return "" if is_ours or re.split(r"[/(]", frame)[0] in _library_roots() else frame


def innermost_own(frames: Iterable[str]) -> str:
    """`frames` begin with the innermost."""
    return next(filter(None, map(own_frame, frames)), "")


def function_of(frame: str) -> str:
    """The same for every line of one function."""
    return f"{match[1]}: {match[3]}" if (match := _FRAME.fullmatch(frame)) else frame
