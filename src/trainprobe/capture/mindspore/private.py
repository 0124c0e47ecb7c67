"""All that the recorder and the monitor use of MindSpore's private interface."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from typing import Any

import mindspore as ms
import numpy as np

# It has moved, and asking for it in the old place warns.
api: Any = sys.modules.get("mindspore.graph.api") or sys.modules["mindspore.common.api"]
executor = api._pynative_executor
jit_context = api.jit_context  # set while jit traces a function
HAS_DISPATCH_MODE = hasattr(ms, "MsDispatchMode")
# Where compiled code is entered: functions under jit, and Cells in graph mode.
JIT_ENTRY = api._JitExecutor, "__call__"
GRAPH_ENTRY = ms.nn.Cell, "compile_and_run"
FORWARD_ENTRY = ms.ops.composite.base, "_pynative_func_grad_forward"
SCALING = "grad_scale_map", "grad_unscale_map"  # the compiled functions behind a LossScaler
_BYTECODE_HOMES = "mindspore.graph._utils.pijit_context", "mindspore.common._pijit_context"


@contextmanager
def unobserved() -> Iterator[None]:
    """Neither autograd nor a dispatch mode sees what runs inside."""
    with getattr(ms._c_expression, "_DisableMsDispatchMode", nullcontext)(), ms._no_grad():
        yield


@functools.cache
def absorb_numpy_fault() -> None:
    """Under NumPy 2, MindSpore 2.10 fails the first call that is given a number, with SystemError.

    That is when it loads NumPy's C interface, once. It could be a call of ours, or one that only a
    dispatch mode passes through Python. This one loads it too, and is refused before it starts the
    runtime, so the script can still choose its device.
    """
    if np.lib.NumpyVersion(np.__version__).major >= 2:
        with _without_stderr(), suppress(Exception):
            ms.ops.Reshape()(ms.Tensor([0.0]), (object(),))


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Both Python's and that of native code."""
    with open(os.devnull, "w") as nothing, redirect_stderr(nothing), ExitStack() as undo:
        with suppress(OSError):  # it is closed
            undo.callback(os.close, before := os.dup(2))
            undo.callback(os.dup2, before, 2)
            os.dup2(nothing.fileno(), 2)
        yield


def wait() -> None:
    """Kernels run later than their calls. This raises their errors, which are the training's."""
    executor.sync()


def drop_graph() -> None:
    """MindSpore does so itself when a kernel fails, except under a dispatch mode."""
    executor.clear_res()


def grad_enabled() -> bool:
    return bool(executor.requires_grad())


def node_of(tensor: Any) -> Any:
    """The autograd node that computed a tensor, if there is one."""
    node = getattr(tensor, "_grad_node", None)
    return None if node is None or node.is_leaf() else node


def earlier_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None and not each.is_leaf()]


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def output_index(tensor: Any) -> int:
    return int(tensor._output_index)


def requires_grad(tensor: Any) -> bool:
    """Autograd also marks every argument of the differentiated function, asked for or not."""
    if isinstance(tensor, ms.Parameter):
        return bool(tensor.requires_grad)
    node = getattr(tensor, "_grad_node", None)
    return node is not None and not (node.is_leaf() and node.name().startswith("input_"))


def mode_depth() -> int:
    return int(ms._c_expression._DispatchGuardStack.depth())


def dtype_of_code(code: int) -> Any:
    """Kernels get their `dtype` arguments as numbers."""
    return ms._c_expression.typing.type_id_to_type(code)


def primitive_class(name: str) -> type | None:
    homes = ms.ops.operations, ms.ops.auto_generate
    return next((getattr(home, name) for home in homes if hasattr(home, name)), None)


def bytecode_capture() -> type | None:
    """The context in which jit's bytecode mode runs a function."""
    homes = map(sys.modules.get, _BYTECODE_HOMES)
    return next((home.PIJitCaptureContext for home in homes if home), None)


def children(cell: Any) -> list[tuple[str, Any]]:
    return [(name, child) for name, child in cell._cells.items() if child is not None]


def own_tensors(cell: Any) -> list[tuple[str, Any]]:
    held = {**cell._params, **getattr(cell, "_buffers", {})}
    return [(name, tensor) for name, tensor in held.items() if tensor is not None]
