"""What is remembered of the autograd nodes that the dump has looked at in one step."""

from typing import Any

from trainprobe.capture.torch import deep_graphs
from trainprobe.capture.torch_base import private

_LOOKS_PER_RELEASE = 4096


class SeenNodes:
    def __init__(self) -> None:
        self._anchors, self._looks = deep_graphs.Anchors(), 0
        self._at_module_edges: set[int] = set()

    def looked_at(self, node: Any) -> None:
        """Freeing a long chain of nodes that Python has seen would overflow the stack."""
        self._anchors.looked_at(node, -1)
        self._looks += 1
        if self._looks % _LOOKS_PER_RELEASE == 0:
            deep_graphs.release()

    def mark_module_edge(self, node: Any) -> None:
        if node is not None:
            self._at_module_edges.add(private.sequence_number(node))

    def is_module_edge(self, node: Any) -> bool:
        return private.sequence_number(node) in self._at_module_edges

    def next_step(self) -> None:
        # Anchors set in forward hold one another, and each release frees only the last.
        for _ in range(self._looks // _LOOKS_PER_RELEASE + 1):
            deep_graphs.release()
        self._looks, self._at_module_edges = 0, set()
