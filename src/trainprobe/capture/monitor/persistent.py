"""Measures what outlives a step besides trained weights: buffers and the optimizers' state."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from trainprobe.capture.monitor.readings import Readings, Scales
from trainprobe.capture.monitor.sampling import BaseSampler
from trainprobe.capture.nested import storable_text
from trainprobe.schema import history
from trainprobe.schema.history import BUFFER, OPTIMIZER_STATE, WEIGHT, Block, Closing, Key

# Adam's state is twice the weights, so reading it at each step would add two thirds to the
# monitor's cost. A NaN or Inf stays in it, and is still there some steps later.
PERIOD = 10
# Running statistics have one element a channel. Larger buffers are mostly masks and tables.
_SMALL = 1 << 14
_SQUARE_OVERFLOWS = 1e19  # in float32 and bfloat16
# Optimizers also keep running values in their groups, so only known settings are taken.
SETTINGS = (
    *("lr", "beta1", "beta2", "eps", "weight_decay", "momentum", "dampening", "alpha", "rho"),
    *("lr_decay", "momentum_decay", "amsgrad", "nesterov", "centered", "maximize"),
    "decoupled_weight_decay",
)
Named = Iterable[tuple[str, Any]]


class Source(Protocol):
    """A framework's tensors, each with its name."""

    def weights(self) -> Named: ...

    def buffers(self, models: Sequence[Any]) -> Named: ...

    def frozen(self) -> Named:
        """Parameters that never required a gradient. A moving average is one."""

    def states(self, optimizer: Any) -> Iterable[tuple[str, Named]]:
        """By the name of the parameter."""

    def groups(self, optimizer: Any) -> Iterable[tuple[str, Mapping[str, Any]]]:
        """Each parameter's name, with the settings of its group."""


class Persistent:
    def __init__(self, sampler: BaseSampler, source: Source) -> None:
        self._sampler, self._source = sampler, source
        self._period = -1  # in which all was last measured

    def before_update(self, optimizer: Any) -> None:
        if "optimizer_state" not in self._sampler.measures:
            return
        firsts: dict[int, tuple[str, Mapping[str, Any]]] = {}
        count = len(getattr(optimizer, "param_groups", ()))  # 0 if the optimizer does not say
        for name, group in self._source.groups(optimizer):
            firsts.setdefault(id(group), (name, group))
            if len(firsts) == count:
                break
        self._take_settings(optimizer, firsts.values())

    def _take_settings(self, optimizer: Any, groups: Named) -> None:
        for name, group in groups:
            group = {**group}
            if isinstance(betas := group.get("betas"), tuple | list):
                group |= zip(("beta1", "beta2"), betas, strict=False)
            if isinstance(decay := group.get("weight_decay"), int | float) and not decay:
                group.pop("decoupled_weight_decay", None)  # without decay, Adam is AdamW
            for setting in filter(group.__contains__, SETTINGS):
                metric = storable_text(f"{type(optimizer).__name__}.{setting}")
                key = Key(history.SETTING, f"{name}:group", 0, metric)
                self._sampler.setting(key, group[setting])

    def finish_step(
        self,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        step: int,
        skipped: bool,
        scales: Scales,
    ) -> Block:
        """The step's rows. An overflow or a NaN makes it look at everything at once."""
        sampler = self._sampler
        is_due, self._period = step // PERIOD != self._period, step // PERIOD
        if "buffers" in sampler.measures:
            self._take(self._buffers(models, small=True))
        if is_due:
            self._take(self._rest(models, optimizers))
        sampler.collect()
        block = sampler.readings.finish(step, skipped, scales)
        rows = block.rows
        if is_due or skipped:
            return block
        if rows["nonfinite"].any() or (rows["norm"] > _SQUARE_OVERFLOWS).any():
            self._take(self._rest(models, optimizers))
            sampler.collect()
            return _joined(block, sampler.readings.finish(step, skipped, scales))
        return block

    def at_close(self, models: Sequence[Any], optimizers: Sequence[Any], step: int) -> Closing:
        """Everything, whatever was selected: it is read only once."""
        sampler, source = self._sampler, self._source
        sampler.collect()
        readings = sampler.readings = Readings(sampler.readings.first_infinities)
        for kind, named in (
            (WEIGHT, source.weights()),
            (BUFFER, source.buffers(models)),
            (BUFFER, source.frozen()),
            (OPTIMIZER_STATE, ((name, tensor) for _, name, tensor in self._states(optimizers))),
        ):
            for name, tensor in named:
                sampler.statistics(Key(kind, name), tensor)
        for optimizer in optimizers:  # for each parameter, since two runs may group them otherwise
            self._take_settings(optimizer, source.groups(optimizer))
        sampler.collect()
        return Closing(readings.series, readings.finish(step, False, Scales()))

    def _take(self, chosen: Iterable[tuple[Key, Any]]) -> None:
        for key, tensor in chosen:
            self._sampler.statistics(key, tensor)

    def _buffers(self, models: Sequence[Any], small: bool) -> Iterator[tuple[Key, Any]]:
        for name, tensor in self._source.buffers(models):
            if (math.prod(tensor.shape) <= _SMALL) == small and self._sampler.wants(name):
                yield Key(BUFFER, name), tensor

    def _rest(self, models: Sequence[Any], optimizers: Sequence[Any]) -> Iterator[tuple[Key, Any]]:
        measures, wants = self._sampler.measures, self._sampler.wants
        if "buffers" in measures:
            yield from self._buffers(models, small=False)
            yield from ((Key(BUFFER, n), each) for n, each in self._source.frozen() if wants(n))
        if "optimizer_state" in measures:
            for owner, name, tensor in self._states(optimizers):
                if wants(owner):
                    yield Key(OPTIMIZER_STATE, name), tensor

    def _states(self, optimizers: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
        for optimizer in optimizers:
            for owner, state in self._source.states(optimizer):
                for part, tensor in state:
                    yield owner, storable_text(f"{owner}:{part}"), tensor


def _joined(first: Block, later: Block) -> Block:
    """Two parts of one step. The later may have more series."""
    assert first.vectors is not None and later.vectors is not None
    (columns,) = first.rows["count"][0].nonzero()
    later.rows[0, columns], later.vectors[0, columns] = (
        first.rows[0, columns],
        first.vectors[0, columns],
    )
    return later
