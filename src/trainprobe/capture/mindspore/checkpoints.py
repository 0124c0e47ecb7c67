"""The tensors that a checkpoint of MindSpore networks and optimizers would hold."""

import gc
import math
from collections.abc import Iterable
from typing import Any

import mindspore as ms

from trainprobe.capture.disk import Held
from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.monitor.names import OPTIMIZERS


def held_by(models: Iterable[Any], optimizers: Iterable[Any]) -> tuple[list[Held], list[Held]]:
    """An optimizer is a Cell, and its state is Parameters."""
    return _sizes(models), _sizes(optimizers)


def living() -> tuple[list[Any], list[Any]]:
    """All models and optimizers that the process has built."""
    cells = [each for each in gc.get_objects() if issubclass(type(each), ms.nn.Cell)]
    cells = [cell for cell in cells if "_cells" in vars(cell)]
    optimizers = [cell for cell in cells if isinstance(cell, OPTIMIZERS)]
    return [cell for cell in cells if not isinstance(cell, OPTIMIZERS)], optimizers


def _sizes(roots: Iterable[Any]) -> list[Held]:
    cells = {id(cell): cell for root in roots for _, cell in root.cells_and_names()}
    return [
        Held(tensor, math.prod(tensor.shape), tensor.itemsize, private.requires_grad(tensor))
        for cell in cells.values()
        for _, tensor in private.own_tensors(cell)
    ]
