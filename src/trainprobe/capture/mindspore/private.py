"""All that the recorder uses of MindSpore's private interface."""

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore.common import api

executor = api._pynative_executor
HAS_DISPATCH_MODE = hasattr(ms, "MsDispatchMode")
# Where compiled code is entered: functions under jit, and Cells in graph mode.
JIT_ENTRY = api._JitExecutor, "__call__"
GRAPH_ENTRY = ms.nn.Cell, "compile_and_run"

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Patch:
    """A method, wrapped on its class. Hooks on Cells and tensors would be compiled in by jit."""

    def __init__(self, home: type, name: str, around: Around) -> None:
        inner, self._own = getattr(home, name), vars(home).get(name)
        self._home, self._name, self._is_removed = home, name, False

        @functools.wraps(inner)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs) if self._is_removed else around(inner, args, kwargs)

        self._wrapper = wrapper
        setattr(home, name, wrapper)

    def lift(self) -> bool:
        """False if another's wrapper lies on top of this one."""
        if vars(self._home).get(self._name) is not self._wrapper:
            return False
        if self._own is None:
            delattr(self._home, self._name)
        else:
            setattr(self._home, self._name, self._own)
        return True

    def put_back(self) -> None:
        setattr(self._home, self._name, self._wrapper)

    def remove(self) -> None:
        self._is_removed = True
        self.lift()


def wait() -> None:
    """Kernels run later than their calls. This raises their errors, which are the training's."""
    executor.sync()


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


def children(cell: Any) -> list[tuple[str, Any]]:
    return [(name, child) for name, child in cell._cells.items() if child is not None]


def own_tensors(cell: Any) -> list[tuple[str, Any]]:
    held = {**cell._params, **getattr(cell, "_buffers", {})}
    return [(name, tensor) for name, tensor in held.items() if tensor is not None]
