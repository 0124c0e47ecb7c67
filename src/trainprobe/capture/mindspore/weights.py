"""Reads and overwrites a Cell's weights, for `copy_weights`."""

from collections.abc import Iterator
from typing import Any

import mindspore as ms

from trainprobe.capture.backend import Weight


def named_weights(model: Any) -> Iterator[tuple[str, Weight]]:
    def is_placeholder(name: str, parameter: Any) -> bool:
        """A norm with `affine=False` keeps a gamma of ones and a beta of zeros."""
        neutral = {"gamma": 1, "beta": 0}.get(name.rpartition(".")[2])
        if neutral is None or parameter.requires_grad:
            return False
        return bool((parameter.float().asnumpy() == neutral).all())

    def weight(parameter: Any, is_needed: bool, is_transposed: bool) -> Weight:
        needs_cast = parameter.dtype == ms.bfloat16
        return Weight(
            tuple(parameter.shape),
            is_needed,
            is_transposed,
            lambda: (parameter.float() if needs_cast else parameter).asnumpy(),
            lambda array: parameter.set_data(ms.Tensor(array).astype(parameter.dtype)),
        )

    cells = dict(model.cells_and_names())
    for name, parameter in model.parameters_and_names():
        kind = type(cells.get(name.rpartition(".")[0])).__name__
        is_transposed = kind == "Conv1D" and parameter.ndim == 2
        yield name, weight(parameter, not is_placeholder(name, parameter), is_transposed)
