"""The parts of MindSpore's private interface that msprobe's interface needs."""

import sys
from collections.abc import Callable
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore import private, settings

executor = private.executor
JIT_CALLS, CELL_COMPILER = (
    private.JIT_ENTRY[0],
    sys.modules[type(executor).__module__]._CellGraphExecutor,
)
Edge = tuple[int, int]  # a node, and which of its results


def is_tracing() -> bool:
    return bool(private.jit_context())


def shows_autograd() -> bool:
    return hasattr(ms.Tensor, "_grad_node") and hasattr(executor, "queue_backward_final_callback")


def backward_pass() -> int:
    return int(executor.get_current_autodiff_engine_id()) if shows_autograd() else -1


def after_backward(action: Callable[[], None]) -> None:
    executor.queue_backward_final_callback(action)


def node_of(tensor: Any) -> Any:
    """None unless a gradient can reach the tensor. Each look gives a new object."""
    return getattr(tensor, "_grad_node", None) if getattr(tensor, "_requires_grad", 0) else None


def identity(node: Any) -> int:
    return int(node._unique_id())


def sequence_number(node: Any) -> int:
    return -1 if node.is_leaf() else int(node._sequence_nr())


def edge_of(tensor: Any) -> Edge:
    return identity(tensor._grad_node), tensor._output_index


def own_parameters(cell: Any) -> dict[str, Any]:
    return {name: value for name, value in cell._params.items() if value is not None}


def own_primitives(cell: Any) -> dict[str, Any]:
    held = {**vars(cell), **getattr(cell, "_primitives", {})}
    return {name: value for name, value in held.items() if isinstance(value, ms.ops.Primitive)}


def has_values(tensor: Any) -> bool:
    """Reading one that is yet to be initialised would draw its random values early."""
    return not (getattr(tensor, "has_init", False) or any(n is None or n < 0 for n in tensor.shape))


def place_in_job() -> tuple[int, int, bool]:
    """The rank, the number of ranks, and whether the process is in a group."""
    return *settings.rank_and_world_size(), bool(ms.communication.GlobalComm.INITED)
