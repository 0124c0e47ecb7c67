"""Keeps PyTorch from overflowing the stack when it frees a very deep autograd graph.

Once Python has looked at a node, freeing it frees the next one recursively, and some tens of
thousands in a chain crash the process. Holding on to every few thousandth cuts the chain.
"""

import ctypes
import sys
from typing import Any

_SPACING = 4096  # each level takes about 200 bytes of stack
# Outlives recordings, since the script may keep its loss for longer. It is never freed: at
# exit, that could start the recursion.
_anchors: list[Any] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_anchors))
_ONLY_OURS = 2  # the list's reference, and getrefcount's own


class Anchors:
    def __init__(self) -> None:
        self._task, self._count = -1, 0
        release()

    def looked_at(self, node: Any, task: int) -> None:
        self._count += 1
        if task > self._task:
            self._task = task
            release()
        if self._count % _SPACING == 0 and not any(node is held for held in _anchors[-1:]):
            _anchors.append(node)


def release() -> None:
    """Drop the anchors that nothing else holds, those nearest to the loss first."""
    index = 0
    while index < len(_anchors):
        if sys.getrefcount(_anchors[index]) <= _ONLY_OURS:
            del _anchors[index]
        else:
            index += 1
