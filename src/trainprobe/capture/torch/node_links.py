"""Links autograd's nodes to the forward calls that made them, on every thread."""

import threading
from collections.abc import Callable
from typing import Any

from trainprobe.capture.forward_index import ForwardCall, ForwardIndex
from trainprobe.capture.torch.deep_graphs import Anchors
from trainprobe.capture.torch_base import private


class NodeLinks:
    def __init__(
        self, thread: int, new_index: Callable[[int], ForwardIndex] = ForwardIndex
    ) -> None:
        """`thread` runs the forward pass."""
        self._thread, self._anchors, self._new_index = thread, Anchors(), new_index
        self.forward = new_index(private.next_sequence_number())
        # Autograd's device threads number the nodes that they recompute on their own.
        self.recomputed: dict[int, tuple[int, ForwardIndex]] = {}

    def next_step(self) -> None:
        self.forward.next_step()
        self.recomputed.clear()

    def index_here(self, recomputes: bool, first_number: int) -> ForwardIndex | None:
        """The one for this thread's new nodes. None on a thread that makes none of interest."""
        thread = threading.get_ident()
        if thread == self._thread:
            return self.forward
        if not recomputes:
            return None
        fresh = private.graph_task(), self._new_index(first_number)
        return self.recomputed.setdefault(thread, fresh)[1]

    def running_node(self) -> Any:
        node = private.current_node()
        if node is not None:
            self._anchors.looked_at(node, private.graph_task())
        return node

    def find(self, node: Any, grad_enabled: bool) -> ForwardCall | None:
        number = private.sequence_number(node)
        if self.recomputed and (own := self.recomputed.get(threading.get_ident())):
            task, index = own
            if task != private.graph_task():
                if found := index.find(number):
                    return found
            elif not grad_enabled:  # back in the outer graph
                del self.recomputed[threading.get_ident()]
        return self.forward.find(number)
