"""Measures parameters: their gradients before and after reduction, weights and moments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.capture.mindspore.monitor.names import OPTIMIZERS, named_cells, named_parameters
from trainprobe.capture.mindspore.monitor.sampler import Sampler, values_of
from trainprobe.capture.module_tree import joined
from trainprobe.capture.monitor import health
from trainprobe.capture.monitor.persistent import SETTINGS
from trainprobe.capture.nested import storable_text
from trainprobe.schema import history
from trainprobe.schema.history import GRADIENT, WEIGHT, Key, Series, sign_places

# What each family of optimizers calls them.
_FIRST, _SECOND = ("exp_avg", "moment1", "moments1"), ("exp_avg_sq", "moment2", "moments2")
_MOMENTUM = (*_FIRST, "moments", "momentum_buf")
_IN_PYTORCH = dict.fromkeys(_FIRST, "exp_avg") | dict.fromkeys(_SECOND, "exp_avg_sq")


class Parameters:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._named: dict[int, tuple[str, Any]] = {}
        self._turns: Counter[int] = Counter()
        self._sums: dict[int, Any] = {}  # a tensor until a second one is added to it
        self._updated: set[int] = set()
        self._trained: set[int] = set()  # frozen on purpose from the start is not watched
        self._extremes: list[float] | None = []  # of the first gradients
        self._has_declared = False

    def look(self, models: Sequence[Any]) -> None:
        self._named = named_parameters(models)
        self._trained |= {number for number, (_, p) in self._named.items() if p.requires_grad}

    def after_backward(self, weights: Sequence[Any], gradients: Sequence[Any]) -> None:
        sampler = self._sampler
        for weight, gradient in zip(weights, gradients, strict=True):
            number = id(weight)
            if number not in self._named or not sampler.wants(name := self._named[number][0]):
                continue
            turn, self._turns[number] = self._turns[number], self._turns[number] + 1
            if (array := values_of(gradient)) is None:
                continue
            if self._extremes is not None and not turn:
                self._extremes.append(float(array.max().real))
            if "micro_gradients" in sampler.measures:
                sampler.tensor(Key(history.MICRO_GRADIENT, name, turn), array)
            if number in self._sums:
                gradient = array = np.asarray(values_of(self._sums[number]) + array)
            if sampler.measures & {"local_gradients", "gradients"}:
                self._sums[number] = gradient
            if "local_gradients" in sampler.measures:
                sampler.tensor(Key(history.LOCAL_GRADIENT, name), array)

    def before_update(self, optimizer: Any, gradients: Sequence[Any]) -> None:
        if "weights" in self._sampler.measures and not self._has_declared:
            self._has_declared = True
            for name, weight in self.weights():  # in the model's order, whoever updates them
                if self._sampler.wants(name) and weight.size:
                    described = tuple(weight.shape), str(weight.dtype).lower()
                    self._sampler.readings.declare(Series(Key(WEIGHT, name), *described))
        for index, name, parameter in self._of(optimizer):
            momentum = _state(optimizer, _MOMENTUM, index)
            self._measure_gradient(name, parameter, gradients[index], momentum)

    def after_update(self, optimizer: Any) -> None:
        for index, name, parameter in self._of(optimizer):
            self._updated.add(id(parameter))
            if "moments" in self._sampler.measures:
                for kind, names in zip(history.MOMENTS, (_FIRST, _SECOND), strict=True):
                    self._sampler.tensor(Key(kind, name), _state(optimizer, names, index))
            self._measure_weight(name, parameter)

    def finish_step(self) -> None:
        """Parameters that no optimizer updated: forgotten ones, or all in a skipped step."""
        for number, (name, parameter) in self._named.items():
            if number in self._trained and number not in self._updated:
                if self._sampler.wants(name):
                    self._measure_gradient(name, parameter, self._sums.get(number), None)
                    self._measure_weight(name, parameter)
        if self._extremes:
            self._sampler.note_precision(self._extremes, False)
            self._extremes = None
        self._turns, self._sums, self._updated = Counter(), {}, set()

    def weights(self) -> Iterator[tuple[str, Any]]:
        return (item for number, item in self._named.items() if number in self._trained)

    def frozen(self) -> Iterator[tuple[str, Any]]:
        """MindSpore keeps running statistics as such parameters, so all count as buffers."""
        return iter(())

    def buffers(self, models: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        yield from (item for number, item in self._named.items() if number not in self._trained)
        for path, cell in named_cells(models):
            for name, tensor in getattr(cell, "_buffers", {}).items():
                if tensor is not None:
                    yield joined(path, name), tensor

    def states(self, optimizer: Any) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
        """An optimizer keeps each kind of state as a tuple, in the order of its parameters."""
        weights = optimizer.parameters
        own, wrapped = set(map(id, weights)), optimizer._cells.values()  # LARS wraps another
        tuples = {
            _IN_PYTORCH.get(part, part): tensors
            for each in (optimizer, *(cell for cell in wrapped if isinstance(cell, OPTIMIZERS)))
            for part, tensors in vars(each).items()
            if isinstance(tensors, ms.ParameterTuple) and len(tensors) == len(weights)
            if id(tensors[0]) not in own and part != "learning_rate"
        }
        for index, name, weight in self._all_of(optimizer):
            found = [(part, tensors[index]) for part, tensors in tuples.items()]
            yield name, found + [("master", weight)] * (id(weight) not in self._named)

    def groups(self, optimizer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        """A learning rate that is a Cell is left out: calling it would run the user's code."""
        if hasattr(optimizer, "param_groups"):
            groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        else:
            groups = _groups_of(optimizer)
        for _, name, weight in self._of(optimizer):
            if id(weight) in groups:
                yield name, groups[id(weight)]

    def _of(self, optimizer: Any) -> Iterator[tuple[int, str, Any]]:
        return (each for each in self._all_of(optimizer) if self._sampler.wants(each[1]))

    def _all_of(self, optimizer: Any) -> Iterator[tuple[int, str, Any]]:
        """In the model's order, and then those that no model holds."""
        held = {id(p): (index, p) for index, p in enumerate(optimizer.parameters)}
        names = {number: name for number, (name, _) in self._named.items() if number in held}
        names |= {n: storable_text(p.name) for n, (_, p) in held.items() if n not in names}
        for number, name in names.items():
            yield held[number][0], name, held[number][1]

    def _measure_gradient(self, name: str, parameter: Any, given: Any, momentum: Any) -> None:
        sampler, key = self._sampler, Key(GRADIENT, name)
        if "weights_before" in sampler.measures:
            sampler.tensor(Key(history.WEIGHT_BEFORE, name), parameter)
        if "gradients" not in sampler.measures:
            return
        if given is None and parameter.size:
            sampler.missing(key, parameter)
        if (gradient := sampler.tensor(key, given)) is None:
            return
        if "histogram" in sampler.measures:
            sampler.numbers(key, health.histogram, gradient)
        if "signs" in sampler.measures:
            signs = gradient.reshape(-1)[sign_places(gradient.size)] > 0
            column = sampler.readings.open(key._replace(metric=history.SIGNS), signs.size)
            sampler.readings.put_vector(column, np.packbits(signs).tobytes())
        if "agreement" in sampler.measures and (momentum := values_of(momentum)) is not None:
            if momentum.size == gradient.size:
                sampler.numbers(key, health.agreement, gradient, momentum)

    def _measure_weight(self, name: str, parameter: Any) -> None:
        sampler, key = self._sampler, Key(WEIGHT, name)
        if "weights" in sampler.measures:
            sampler.tensor(key, parameter)
        if "spectrum" in sampler.measures and parameter.ndim > 1:
            if (weight := values_of(parameter)) is not None:
                sampler.numbers(key, health.spectrum, weight)


def _groups_of(optimizer: Any) -> dict[int, dict[str, Any]]:
    """By parameter. `nn`'s optimizers keep a setting as one value, or as one for each parameter."""
    settings = {n: getattr(optimizer, n, getattr(optimizer, f"use_{n}", None)) for n in SETTINGS}
    settings["maximize"] = bool(settings["maximize"])  # most have no such switch, and minimise
    settings["lr"] = None if optimizer.dynamic_lr else optimizer.learning_rate
    if optimizer.loss_scale != 1:  # some multiply the decay by it, and others do not
        del settings["weight_decay"]
    each = {name: values for name, values in settings.items() if isinstance(values, tuple)}
    distinct: dict[tuple[bytes, ...], dict[str, Any]] = {}
    groups = {}
    for index, weight in enumerate(optimizer.parameters):
        own = {name: values[index] for name, values in each.items()}
        mark = tuple(np.asarray(values_of(value)).tobytes() for value in own.values())
        groups[id(weight)] = distinct.setdefault(mark, settings | own)
    return groups


def _state(optimizer: Any, names: Sequence[str], index: int) -> Any:
    for name in names:
        tensors = getattr(optimizer, name, None)
        if isinstance(tensors, tuple | list) and len(tensors) == len(optimizer.parameters):
            return tensors[index]
    return None
