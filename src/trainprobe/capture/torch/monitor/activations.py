"""Measures what modules take and give, the gradients of that, and their attention."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainprobe.capture.module_tree import joined
from trainprobe.capture.monitor.sampling import MOST_CALLS, MOST_TENSORS
from trainprobe.capture.patching import Patch
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch.monitor import health
from trainprobe.capture.torch.monitor.names import named_modules
from trainprobe.capture.torch.monitor.sampler import Sampler, local_part
from trainprobe.capture.torch_base import private
from trainprobe.schema.history import ACTIVATION, ACTIVATION_GRADIENT, Key

_ATTENTION = re.compile("attn|attention", re.IGNORECASE)


class Activations:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._undo = sampler, ExitStack()
        self._paths: dict[int, tuple[str, nn.Module]] = {}
        self._turns: Counter[Any] = Counter()
        self._attending: list[tuple[nn.Module, str]] = []
        self._has_scores = False

    def look(self, models: Sequence[nn.Module], with_attention: bool) -> None:
        self.remove()
        self._paths = {id(m): (p, m) for p, m in named_modules(models) if self._sampler.wants(p)}
        undo = self._undo
        undo.enter_context(ModuleHooks(self._before if with_attention else None, self._after))
        if with_attention:
            fused = functional, "scaled_dot_product_attention", self._on_fused
            softmaxes = ((home, "softmax", self._on_softmax) for home in (torch, torch.Tensor))
            for home, name, observe in (fused, *softmaxes):
                observed = self._observed(getattr(home, name), observe)
                undo.enter_context(Patch(home, name, observed))

    def remove(self) -> None:
        self._undo.close()
        self._attending.clear()
        self._paths, self._turns, self._attending = {}, Counter(), []

    def _observed(self, function: Any, observe: Callable[..., None]) -> Callable[..., Any]:
        attending = self._attending  # of this step: a patch on top may call this one later too

        @functools.wraps(function)
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if not torch.compiler.is_compiling() and attending and _is_training_pass():
                self._sampler.guarded(lambda: observe(result, *args, **kwargs))
            return result

        return observed

    def _before(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        if id(module) in self._paths:
            path = self._paths[id(module)][0]
            if _ATTENTION.search(type(module).__name__ + path.rpartition(".")[2]):
                self._attending.append((module, path))
                self._has_scores = False

    def _after(self, module: nn.Module, args: Any, output: Any, frame: FrameType) -> None:
        if id(module) not in self._paths:
            return
        path = self._paths[id(module)][0]
        if self._attending and self._attending[-1][0] is module:
            if not self._has_scores and _is_training_pass():
                self._sampler.guarded(self._on_core_attention, args)
            self._attending.pop()
        if not torch.is_grad_enabled():  # evaluation, or a pass that checkpointing repeats
            return
        is_repeat = private.graph_task() != -1
        if self._turns[path] < MOST_CALLS and not (is_repeat and self._turns[path, "forward"]):
            turn = self._turns[path]
            self._turns.update([path] if is_repeat else [path, (path, "forward")])
            inputs = args, private.keyword_arguments(frame)
            self._sampler.guarded(self._measure, path, turn, inputs, output)

    def _measure(self, path: str, turn: int, inputs: Any, output: Any) -> None:
        sampler, measures = self._sampler, self._sampler.measures
        sides = {"output": _floats(output)}
        if "inputs" in measures:
            sides = {"input": _floats(inputs)} | sides
        for side, tensors in sides.items():
            for index, tensor in enumerate(tensors):
                key = Key(ACTIVATION, joined(path, side + str(index or "")), turn)
                if "activations" in measures or side == "input":
                    sampler.tensor(key, tensor)
                if "activation_gradients" in measures and tensor.grad_fn is not None:
                    key = key._replace(kind=ACTIVATION_GRADIENT)
                    tensor.register_hook(functools.partial(sampler.guarded, self._on_gradient, key))
        if "spread" in measures and (first := _first_part(_floats(inputs))) is not None:
            sampler.numbers(Key(ACTIVATION, joined(path, "input"), turn), health.spread, first)
        if "similarity" in measures and (first := _first_part(sides["output"])) is not None:
            if first.dim() == 3 and first.shape[1] > 1:
                key = Key(ACTIVATION, joined(path, "output"), turn)
                sampler.numbers(key, health.similarity, first)

    def _on_gradient(self, key: Key, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._sampler.tensor(key, gradient)

    def _on_softmax(self, result: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        part = local_part(result)
        if part is not None and part.dim() >= 3 and dim in (-1, part.dim() - 1):
            self._score(health.of_probabilities, part[0] if part.dim() > 3 else part)

    def _on_fused(
        self,
        result: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **others: Any,
    ) -> None:
        is_plain = all(type(x) is torch.Tensor for x in (query, key, attn_mask) if x is not None)
        if is_plain and query.dim() == key.dim() in (3, 4) and not query.is_nested:
            query, key = (x if x.dim() == 4 else x[None] for x in (query, key))
            self._score(health.of_attention, query, key, attn_mask, is_causal, scale)

    def _on_core_attention(self, args: Any) -> None:
        """Megatron's takes queries and keys as [tokens, batch, heads, width], and is causal."""
        given = [x for x in args[:2] if type(x) is torch.Tensor and x.dim() == 4]
        if len(given) == 2:
            query, key = (x.permute(1, 2, 0, 3) for x in given)
            if query.shape[-1] == key.shape[-1] and query.shape[1] % key.shape[1] == 0:
                self._score(health.of_attention, query, key, None, True, None)

    def _score(self, measure: Callable[..., Any], *args: Any) -> None:
        name, self._has_scores = joined(self._attending[-1][1], "scores"), True
        if self._turns[name] < MOST_CALLS:
            self._sampler.numbers(Key(ACTIVATION, name, self._turns[name]), measure, *args)
            self._turns[name] += 1


def _is_training_pass() -> bool:
    return torch.is_grad_enabled() and private.graph_task() == -1


def _floats(values: Any) -> list[torch.Tensor]:
    leaves = flattened(value=values).tensors
    floats = [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return floats[:MOST_TENSORS]


def _first_part(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    part = local_part(tensors[0]) if tensors else None
    return part if part is not None and part.dim() and part.layout is torch.strided else None
