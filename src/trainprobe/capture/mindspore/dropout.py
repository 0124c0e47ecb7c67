"""Turns dropout off, so that runs on different devices or frameworks can be compared."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.private import unobserved
from trainprobe.capture.patching import wrap

_WITH_MASK = ("Dropout", "Dropout2D", "Dropout3D", "DropoutExt")
_WITHOUT_MASK = ("FuncDropoutExt", "Dropout2dExt")


@contextmanager
def dropout_off() -> Iterator[None]:
    """Every dropout Cell and function ends in one of these primitives. jit does not call them."""

    def keep_all(call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if private.jit_context() or len(args) < 2:
            return call(*args, **kwargs)
        if type(args[0]).__name__ in _WITHOUT_MASK:
            return args[1]
        with unobserved():
            return args[1], ms.ops.ones_like(args[1])

    with ExitStack() as undo:
        for name in *_WITH_MASK, *_WITHOUT_MASK:
            if primitive := private.primitive_class(name):
                undo.enter_context(wrap(primitive, "__call__", keep_all))
        yield
