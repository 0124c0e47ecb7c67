"""Measures parameters: their gradients before and after reduction, weights and moments."""

import functools
import statistics
import weakref
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch.monitor import health
from trainprobe.capture.torch.monitor.names import named_parameters
from trainprobe.capture.torch.monitor.sampler import Sampler, is_shard, local_part
from trainprobe.capture.torch.monitor.sharded import Sharded
from trainprobe.capture.torch.settings import reduced_precision
from trainprobe.capture.torch.stacks.stack import gradient_of
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import copy_to_host
from trainprobe.operators.precision import is_reduced
from trainprobe.schema import history
from trainprobe.schema.history import GRADIENT, WEIGHT, Key, Series, sign_places

_FEWEST_UNSEEN = 3  # fewer may be a last look at the model, with other weights loaded


class Parameters:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._named: dict[int, tuple[str, torch.Tensor]] = {}
        self._trained: set[int] = set()  # frozen on purpose from the start is not watched
        self._hooked: dict[int, tuple[weakref.ref[Any], list[Any]]] = {}
        self._turns: Counter[str] = Counter()
        self._owned: set[int] = set()
        self._declared: set[int] = set()  # of optimizers
        self.stepped: set[int] = set()  # optimizers that ever have
        self.versions: dict[str, set[int]] = defaultdict(set)  # that this step's backward has met
        self._sharded = Sharded()
        self.missed_backward = False  # the models were found only at this step's update
        self._extremes: list[torch.Tensor] | None = []  # of the first gradients
        self._models: Sequence[nn.Module] = ()
        self._signs: list[tuple[int, torch.Tensor]] = []

    def look(self, models: Sequence[nn.Module]) -> None:
        """Parameters may be replaced, added or thawed between steps."""
        self._named = {id(p): (name, p) for name, p in named_parameters(models)}
        self._sharded.look(models)
        self._models = models
        self._trained = {
            n for n, (_, p) in self._named.items() if p.requires_grad or n in self._trained
        }
        for name, parameter in self._watched(self._named):
            self.hook(name, parameter)

    def hook(self, name: str, parameter: torch.Tensor) -> None:
        known = self._hooked.get(id(parameter))
        is_new = known is None or known[0]() is not parameter
        # FSDP2 calls a shard's hooks after the reduction. Its whole parameter is hooked instead.
        if is_new and parameter.requires_grad and parameter.is_leaf and not is_shard(parameter):
            guarded = self._sampler.guarded
            own = functools.partial(guarded, self._on_micro_batch, name)
            summed = functools.partial(self._on_accumulated, name)
            handles = [
                parameter.register_hook(torch.utils.hooks.unserializable_hook(own)),
                parameter.register_post_accumulate_grad_hook(summed),
            ]
            self._hooked[id(parameter)] = weakref.ref(parameter), handles

    def remove(self) -> None:
        while self._hooked:
            for handle in self._hooked.popitem()[1][1]:
                handle.remove()
        self._named, self._models = {}, ()
        self._sharded.forget()

    def before_update(self, optimizer: Any) -> None:
        tensors = [each for group in optimizer.param_groups for each in group["params"]]
        held, sampler = set(map(id, tensors)), self._sampler
        parts = self._sharded.notice(optimizer, tensors)
        elsewhere = self._sharded.elsewhere() if parts else []
        self._owned.update(id(each.of.weight) for each in (*parts, *elsewhere))
        if id(optimizer) not in self._declared and "gradients" in sampler.measures:
            self._declared.add(id(optimizer))
            self._sharded.describe_peers(sampler.readings)
            self._declare(held - self._sharded.flats(optimizer))
            for part in (each for each in elsewhere if sampler.wants(each.name)):
                sampler.readings.declare(Series(Key(GRADIENT, part.name), (0,), "", True))
        for name, parameter, state in self._of(optimizer):
            self._measure_before(name, parameter)
            given = gradient_of(parameter)
            self._measure_gradient(name, parameter, given, state, id(parameter) in held)
        for part in (each for each in parts if each.of.length and sampler.wants(each.name)):
            if part.of.weight.requires_grad:
                own = part.cut(part.of.flat)
                self._measure_before(part.name, own)
                self._measure_gradient(
                    part.name, own, part.gradient(), part.state(optimizer), False
                )

    def after_update(self, optimizer: Any) -> None:
        for name, parameter, state in self._of(optimizer):
            self._measure_moments(name, state)
            self._measure_weight(name, parameter)
        if not (parts := self._sharded.of(optimizer)):
            return
        for part in (each for each in parts if each.of.length and self._sampler.wants(each.name)):
            self._measure_moments(part.name, part.state(optimizer))
        weights = {id(part.of.weight) for part in (*parts, *self._sharded.elsewhere())}
        for name, tensor in self._at_rest(self._trained & weights):
            if self._sampler.wants(name):
                self._measure_weight(name, tensor)

    def updates_between_backward_passes(self) -> int:
        count = statistics.median_high([len(each) - 1 for each in self.versions.values()] or [0])
        return count if count >= _FEWEST_UNSEEN else 0

    def finish_step(self, optimizers: Sequence[Any]) -> None:
        """Parameters that no optimizer holds: forgotten ones, or copies of its master weights.

        Also those that get gradients while their optimizer has never stepped.
        """
        held = _held(*optimizers)
        if self.stepped:
            idle = _held(*(each for each in optimizers if id(each) not in self.stepped))
            held -= {n for n in idle & self._named.keys() if self._turns[self._named[n][0]]}
        for name, parameter in self._watched(self._named.keys() - held - self._owned):
            self._measure_before(name, parameter)
            self._measure_gradient(name, parameter, gradient_of(parameter), {}, False)
            for own, tensor in self._sharded.at_rest(name, parameter):
                self._measure_weight(own, tensor)
        for column, signs in self._signs:
            self._sampler.readings.put_vector(column, np.packbits(copy_to_host(signs)).tobytes())
        if self._extremes:
            self._note_precision(self._extremes)
        self._extremes = None if self._extremes else self._extremes
        self._turns, self._owned, self._signs = Counter(), set(), []
        self.missed_backward = False

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._at_rest(self._trained)

    def frozen(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._at_rest(self._named.keys() - self._trained)

    def _at_rest(self, numbers: Container[int]) -> Iterator[tuple[str, torch.Tensor]]:
        for number, item in self._named.items():
            yield from self._sharded.at_rest(*item) if number in numbers else ()

    def buffers(self, models: Sequence[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
        named = named_parameters(models, buffers=True)
        return (item for item in named if not item[1].is_nested)  # those have no shape

    def states(self, optimizer: Any) -> Iterator[tuple[str, list[tuple[str, torch.Tensor]]]]:
        """Weights that are not the model's own, such as master weights, count as state."""
        plain = ((n, t, t, optimizer.state.get(t)) for n, t in self._names_in(optimizer))
        cut = (
            (part.name, part.of.flat, part.cut(part.of.flat), part.state(optimizer))
            for part in self._sharded.of(optimizer)
            if part.of.length
        )
        for name, held, own, state in chain(plain, cut):
            parts = state.items() if isinstance(state, dict) else [("state", state)]
            leaves = flattened(**{str(part): value for part, value in parts if part != "step"})
            found = list(zip(leaves.names, leaves.tensors, strict=True))
            found += [("master", own)] * (id(held) not in self._named)
            yield name, [item for item in found if isinstance(item[1], torch.Tensor)]

    def groups(self, optimizer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        cut = ((part.name, part.of.flat) for part in self._sharded.of(optimizer))
        for name, held in chain(self._names_in(optimizer), cut):
            if id(held) in groups and self._sampler.wants(name):
                yield name, groups[id(held)]

    def _names_in(self, optimizer: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor that the optimizer updates, under its parameter's name."""
        held = _held(optimizer) - self._sharded.flats(optimizer)
        for number, (name, parameter) in self._named.items():
            master: Any = parameter if number in held else getattr(parameter, "main_param", None)
            if id(master) in held:
                held.discard(id(master))
                yield name, master
        yield from self._outside(optimizer, held)

    def _outside(self, optimizer: Any, held: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of `held` that no model has."""
        for number, group in enumerate(optimizer.param_groups):
            for index, flat in enumerate(group["params"]):
                if id(flat) in held and id(flat) not in self._named and flat.requires_grad:
                    yield f"{history.FLAT}{number}.{index}", flat

    def _declare(self, held: set[int]) -> None:
        """Frozen parameters get a series too, so that their places among the others are known."""
        for number, (name, parameter) in self._named.items():
            if number in held and self._sampler.wants(name):
                if number not in self._trained:
                    key = Key(GRADIENT, name, 0, history.NOT_REQUIRED)
                    self._sampler.readings.open(key, 0, tuple(parameter.shape))
                else:  # until it is measured
                    given = getattr(parameter, "main_grad", parameter.grad)
                    self._sampler.missing(
                        Key(GRADIENT, name), parameter if given is None else given
                    )
        if "weights" in self._sampler.measures:  # in the model's order, whoever updates them
            for name, tensor in self._at_rest(self._trained):
                if self._sampler.wants(name):
                    self._sampler.declare(Key(WEIGHT, name), tensor)

    def _watched(self, numbers: Iterable[int]) -> Iterator[tuple[str, torch.Tensor]]:
        chosen = self._trained.intersection(numbers)
        named = (item for number, item in self._named.items() if number in chosen)
        return (item for item in named if self._sampler.wants(item[0]))

    def _of(self, optimizer: Any) -> Iterator[tuple[str, torch.Tensor, Any]]:
        """In the model's order. Megatron's optimizers hold a copy of each, as `main_param`."""
        held = _held(optimizer) - self._sharded.flats(optimizer)
        for name, parameter in self._watched(self._named):
            master = parameter if id(parameter) in held else getattr(parameter, "main_param", None)
            if id(master) in held:
                held.discard(id(master))
                self._owned.add(id(parameter))
                yield name, parameter, optimizer.state.get(master, {})
        if not self._sampler.targets:
            for name, flat in self._outside(optimizer, held):
                yield name, flat, optimizer.state.get(flat, {})

    def _on_micro_batch(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        turn, self._turns[name] = self._turns[name], self._turns[name] + 1
        if "micro_gradients" in self._sampler.measures and self._sampler.wants(name):
            self._sampler.tensor(Key(history.MICRO_GRADIENT, name, turn), gradient)
        if self._extremes is not None and not turn:
            part = local_part(gradient)
            if part is not None and part.is_floating_point() and part.layout is torch.strided:
                self._extremes.append(part.max().float())

    def _on_accumulated(self, name: str, parameter: Any) -> None:
        if not torch.compiler.is_compiling():
            # In unmeasured steps too: after updates that it misses, the monitor may stay in one.
            self.versions[name].add(private.version(parameter))
            self._sampler.guarded(self._measure_local_gradient, name, parameter)

    def _measure_local_gradient(self, name: str, parameter: Any) -> None:
        if "local_gradients" in self._sampler.measures and self._sampler.wants(name):
            gradient, main = parameter.grad, getattr(parameter, "main_grad", None)
            if main is not None:  # after a fused accumulation, `grad` is uninitialised
                is_added = getattr(parameter, "grad_added_to_main_grad", False)
                gradient = main if is_added or gradient is None else main + gradient
            if gradient is not None:
                self._sampler.tensor(Key(history.LOCAL_GRADIENT, name), gradient)

    def _measure_before(self, name: str, weight: torch.Tensor) -> None:
        if "weights_before" in self._sampler.measures:
            self._sampler.tensor(Key(history.WEIGHT_BEFORE, name), weight)

    def _measure_gradient(
        self, name: str, parameter: Any, given: Any, state: Any, is_held: bool
    ) -> None:
        sampler, key = self._sampler, Key(GRADIENT, name)
        if "gradients" not in sampler.measures:
            return
        if given is None:
            # Otherwise a wrapper may have taken it away.
            if is_held or not (self._turns[name] or self.missed_backward):
                sampler.missing(key, parameter)
            return
        if (gradient := sampler.tensor(key, given)) is None:
            return
        if "histogram" in sampler.measures:
            sampler.numbers(key, health.histogram, gradient)
        if "signs" in sampler.measures:
            places = torch.from_numpy(sign_places(gradient.numel())).to(gradient.device)
            column = sampler.readings.open(key._replace(metric=history.SIGNS), len(places))
            self._signs.append((column, gradient.reshape(-1)[places] > 0))
        momentum = state.get("exp_avg", state.get("momentum_buffer"))
        if "agreement" in sampler.measures and isinstance(momentum, torch.Tensor):
            momentum = local_part(momentum)
            if momentum is not None and momentum.numel() == gradient.numel():
                sampler.numbers(key, health.agreement, gradient, momentum)

    def _measure_moments(self, name: str, state: Any) -> None:
        sampler = self._sampler
        for kind in history.MOMENTS if "moments" in sampler.measures else ():
            if isinstance(state.get(kind), torch.Tensor):
                sampler.tensor(Key(kind, name), state[kind])

    def _measure_weight(self, name: str, parameter: torch.Tensor) -> None:
        sampler = self._sampler
        if "weights" in sampler.measures:
            sampler.tensor(Key(WEIGHT, name), parameter)
        if "spectrum" in sampler.measures and parameter.dim() > 1 and not is_shard(parameter):
            if (weight := local_part(parameter)) is not None and weight.is_floating_point():
                sampler.numbers(Key(WEIGHT, name), health.spectrum, weight)

    def _note_precision(self, extremes: list[torch.Tensor]) -> None:
        device, switches = extremes[0].device.type, reduced_precision()
        has_tf32 = any(is_reduced(each, device, switches) for each in _products_of(self._models))
        self._sampler.note_precision([value.item() for value in extremes], has_tf32)


def _products_of(models: Sequence[nn.Module]) -> list[str]:
    """TF32 is on by default for cuDNN alone, which a model without its layers never calls."""
    modules = [module for model in models for module in model.modules()]
    # Sharding may flatten a layer's weight, and a filter may be applied without a layer.
    convolves = any(isinstance(each, nn.modules.conv._ConvNd) for each in modules) or any(
        tensor is not None and tensor.dim() > 2
        for module in modules
        for are_buffers in (False, True)
        for _, tensor in private.own_tensors(module, are_buffers)
    )
    recurs = any(isinstance(each, nn.RNNBase) for each in modules)
    return ["mm", *["convolution"] * (convolves or not models), *["_cudnn_rnn"] * recurs]


def _held(*optimizers: Any) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
