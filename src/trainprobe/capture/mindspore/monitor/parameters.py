"""Measures parameters: their gradients before and after reduction, weights and moments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.capture.mindspore.monitor.names import named_parameters
from trainprobe.capture.mindspore.monitor.sampler import Sampler, values_of
from trainprobe.capture.monitoring import health
from trainprobe.capture.nested import storable_text
from trainprobe.schema import history
from trainprobe.schema.history import GRADIENT, WEIGHT, Key, sign_places

# What each family of optimizers calls them.
_FIRST, _SECOND = ("exp_avg", "moment1", "moments1"), ("exp_avg_sq", "moment2", "moments2")
_MOMENTUM = (*_FIRST, "moments", "momentum_buf")


class Parameters:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._named: dict[int, tuple[str, Any]] = {}
        self._turns: Counter[int] = Counter()
        self._sums: dict[int, Any] = {}  # a tensor until a second one is added to it
        self._updated: set[int] = set()
        self._trained: set[int] = set()  # frozen on purpose from the start is not watched
        self._extremes: list[float] | None = []  # of the first gradients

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

    def _of(self, optimizer: Any) -> Iterator[tuple[int, str, Any]]:
        """In the model's order, and then those that no model holds."""
        held = {id(p): (index, p) for index, p in enumerate(optimizer.parameters)}
        names = {number: name for number, (name, _) in self._named.items() if number in held}
        names |= {n: storable_text(p.name) for n, (_, p) in held.items() if n not in names}
        for number, name in names.items():
            if self._sampler.wants(name):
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


def _state(optimizer: Any, names: Sequence[str], index: int) -> Any:
    for name in names:
        tensors = getattr(optimizer, name, None)
        if isinstance(tensors, tuple | list) and len(tensors) == len(optimizer.parameters):
            return tensors[index]
    return None
