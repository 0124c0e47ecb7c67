"""What MindSpore's kernels should give, by their names.

They are written in NumPy, since MindSpore cannot be its own judge: many of its CPU kernels refuse
float64, and some take it and compute in fp32.

A reference takes the kernel's arguments by position, and its primitive's attributes by keyword.
It returns an array, or a tuple that may stop early and holds None for a result that it does not
predict. It writes in place what the kernel does.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainprobe.replay.mindspore.references import (
    gradients,
    layers,
    pointwise,
    selection,
    sums,
    windows,
)


def _by_name(*modules: ModuleType) -> dict[str, Callable[..., Any]]:
    rows = (row for module in modules for row in module.REFERENCES.items())
    return {name: function for names, function in rows for name in names.split()}


SHIPPED = _by_name(layers, pointwise, selection, sums, windows)
GRADIENTS = _by_name(gradients)
