"""Finds and names the models, optimizers and loss scalers of a training."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from trainprobe.capture.module_tree import joined
from trainprobe.schema.errors import TrainprobeError

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
_WRAPPERS = ("mindspore.nn.wrap.", "mindspore.train.")
_WRAPPED = ("network", "_backbone", "_network", "_op")


def as_models(given: Any) -> list[Any] | None:
    if given is None:
        return None
    models = list(given) if isinstance(given, list | tuple) else [given]
    if odd := [each for each in models if not isinstance(each, nn.Cell)]:
        raise TrainprobeError(f"the model must be a Cell or a list of them, not {type(odd[0])}.")
    return models


def as_optimizers(given: Any) -> list[Any]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    if odd := [each for each in optimizers if not isinstance(each, OPTIMIZERS)]:
        raise TrainprobeError(
            f"the optimizer must be one of MindSpore's, not {type(odd[0])}. "
            "Pass None, and call the monitor's step() where a step ends."
        )
    return optimizers


def unwrapped(cell: Any) -> Any:
    """The network inside the Cells that add a loss, casts or an update."""
    if any(kind.__module__.startswith(_WRAPPERS) for kind in type(cell).__mro__):
        inner = [cell._cells[name] for name in _WRAPPED if cell._cells.get(name) is not None]
        return unwrapped(inner[0]) if inner else cell
    return cell


def named_cells(models: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """By attribute, since a Parameter's own name depends on how its model was put together."""
    seen: set[int] = set()
    waiting = [(str(n) * (len(models) > 1), model) for n, model in enumerate(models)][::-1]
    while waiting:
        path, cell = waiting.pop()
        cell = unwrapped(cell)
        if id(cell) not in seen and not isinstance(cell, OPTIMIZERS):
            seen.add(id(cell))
            yield path, cell
            children = reversed(cell._cells.items())
            waiting += [(joined(path, name), c) for name, c in children if c is not None]


def named_parameters(models: Sequence[Any]) -> dict[int, tuple[str, Any]]:
    """By identity. A tied weight has its first name."""
    named: dict[int, tuple[str, Any]] = {}
    for path, cell in named_cells(models):
        for name, parameter in cell._params.items():
            if parameter is not None:
                named.setdefault(id(parameter), (joined(path, name), parameter))
    return named


def instances(kind: Any) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def owners_of(optimizer: Any) -> list[Any]:
    """The fewest outermost Cells that hold an optimizer's parameters."""
    cells = [c for c in instances(nn.Cell) if "_cells" in vars(c) and unwrapped(c) is c]
    cells = [cell for cell in cells if not isinstance(cell, OPTIMIZERS)]
    inner = {id(unwrapped(c)) for cell in cells for c in cell._cells.values() if c is not None}
    roots = [(named_parameters([c]).keys(), c) for c in cells if id(c) not in inner]
    wanted, chosen = dict.fromkeys(map(id, optimizer.parameters)), []
    while wanted:
        first = next(iter(wanted))
        holders = [each for each in roots if first in each[0]]
        held, root = max(holders, key=lambda x: len(x[0] & wanted.keys()), default=({first}, None))
        wanted = {number: None for number in wanted if number not in held}
        chosen += [root] * (root is not None)
    return chosen
