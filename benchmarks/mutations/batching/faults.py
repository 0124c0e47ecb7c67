"""Faults in one module that only some way of batching brings out."""

import random
from collections.abc import Callable

import torch
from torch import nn

# Each plants itself, and returns the path of the module to blame; None if the model has no place.
Plant = Callable[[nn.Module, random.Random, Callable[[torch.Tensor], bool]], str | None]


def _attention(model: nn.Module, chance: random.Random) -> tuple[str, nn.Module]:
    found = [(path, each) for path, each in model.named_modules() if hasattr(each, "scaling")]
    return chance.choice(found)


def _change_arguments(module: nn.Module, when: Callable, change: Callable[[dict], None]) -> None:
    def hook(_, args, kwargs):
        if when(args[0] if args else kwargs["hidden_states"]):
            change(kwargs)
        return args, kwargs

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _change_result(module: nn.Module, when: Callable, change: Callable) -> None:
    module.register_forward_hook(lambda _, args, out: change(out) if when(args[0]) else out)


def shifted_position(model, chance, when):
    path, attention = _attention(model, chance)
    rotary = next((m for p, m in model.named_modules() if p.endswith("rotary_emb")), None)
    if rotary is None:
        return None

    def change(kwargs):
        cos, sin = kwargs["position_embeddings"]
        angle = rotary.inv_freq.repeat(2).to(cos)
        kwargs["position_embeddings"] = (
            cos * angle.cos() - sin * angle.sin(),
            sin * angle.cos() + cos * angle.sin(),
        )

    _change_arguments(attention, when, change)
    return path


def other_scale(model, chance, when):
    path, attention = _attention(model, chance)
    right, factor = attention.scaling, chance.choice([0.5, 2.0])

    def hook(_, args, kwargs):
        attention.scaling = right * (
            factor if when(args[0] if args else kwargs["hidden_states"]) else 1
        )

    attention.register_forward_pre_hook(hook, with_kwargs=True)
    return path


def lost_mask(model, chance, when):
    path, attention = _attention(model, chance)
    is_causal = getattr(attention, "is_causal", False)

    def change(kwargs):
        if (mask := kwargs.get("attention_mask")) is not None:
            allowed = torch.ones_like(mask, dtype=torch.bool)
            allowed = allowed.tril(mask.shape[-1] - mask.shape[-2]) if is_causal else allowed
            kwargs["attention_mask"] = (
                allowed if mask.dtype == torch.bool else (~allowed * -1e9).to(mask)
            )

    _change_arguments(attention, when, change)
    return path


def stale_cache(model, chance, when):
    """The cached values stand one place off from their keys."""
    path, attention = _attention(model, chance)

    def change(kwargs):
        cache = next((each for each in kwargs.values() if hasattr(each, "layers")), None)
        if cache is not None:
            layer = cache.layers[attention.layer_idx]
            layer.values = layer.values.roll(1, dims=-2)

    _change_arguments(attention, when, change)
    return path


def _layer(model: nn.Module, chance: random.Random) -> tuple[str, nn.Module]:
    kinds = nn.Linear, nn.LayerNorm, nn.Conv2d
    found = [
        (path, each)
        for path, each in model.named_modules()
        if isinstance(each, kinds) or type(each).__name__.endswith(("Conv1D", "RMSNorm"))
    ]
    return chance.choice(found[1:-1])


def leak_along_the_row(model, chance, when):
    path, layer = _layer(model, chance)
    _change_result(layer, when, lambda out: out + 0.5 * out.roll(1, dims=min(1, out.ndim - 2)))
    return path


def leak_between_rows(model, chance, when):
    path, layer = _layer(model, chance)
    _change_result(layer, when, lambda out: out + 0.5 * (out.roll(1, dims=0) - out))
    return path


def skipped_channels(model, chance, when):
    """As a kernel for some shapes that forgets its tail."""
    path, layer = _layer(model, chance)

    def change(out):
        return out * (torch.arange(out.shape[-1]) < out.shape[-1] * 3 // 4)

    _change_result(layer, when, change)
    return path
