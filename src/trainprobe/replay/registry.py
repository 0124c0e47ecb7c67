"""References that users register for their own operators."""

from collections.abc import Callable
from typing import Any, TypeVar

from trainprobe.schema.errors import TrainprobeError

Function = TypeVar("Function", bound=Callable[..., Any])
REGISTERED: dict[str, Callable[..., Any]] = {}


def register_reference(operator: str) -> Callable[[Function], Function]:
    """Decorates a function that says what a custom operator should give, for `check`.

    It is called like the operator, with float64 copies of the inputs on the CPU. It returns the
    same results, or None for one that is not to be checked, and writes in place what the operator
    does. It may not use autograd.

    Args:
        operator: Its namespace and name, such as `"mylib.fused_mlp"`.
    """
    parts = operator.replace("::", ".").split(".") if isinstance(operator, str) else []
    if len(parts) not in (2, 3) or not all(parts):
        raise TrainprobeError(
            f"register_reference: give the operator's name with its namespace, such as "
            f"'mylib.fused_mlp', not {operator!r}."
        )

    def register(function: Function) -> Function:
        REGISTERED[".".join(parts).removesuffix(".default")] = function
        return function

    return register
