"""What an architecture calls in one forward pass, which is where it can be changed."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from unittest import mock

import torch
from torch.nn import functional as F

from mutations import architectures


@dataclass
class Survey:
    # Called modules in order, each with a number that those with the same input share.
    inputs: dict[str, int] = field(default_factory=dict)
    # For functions of `torch.nn.functional`, the innermost module around the first call.
    callers: dict[str, str] = field(default_factory=dict)


@cache
def survey(name: str, attention: str, dropout: float) -> Survey:
    model = architectures.build(name, attention, dropout)
    found, running, alive = Survey(), [], []

    def enter(path, _module, inputs):
        running.append(path)
        alive.append(inputs[0] if inputs else object())  # so that no id is used twice
        found.inputs.setdefault(path, id(alive[-1]))

    def leave(*_):
        running.pop()

    def watch(function, original, *args, **kwargs):
        if function != "dropout" or (args[1] if len(args) > 1 else kwargs["p"]):
            found.callers.setdefault(function, running[-1])
        return original(*args, **kwargs)

    for path, module in model.named_modules():
        module.register_forward_pre_hook(partial(enter, path))
        module.register_forward_hook(leave)
    with ExitStack() as patches, torch.no_grad():
        for function in ("softmax", "scaled_dot_product_attention", "cross_entropy", "dropout"):
            watched = partial(watch, function, getattr(F, function))
            patches.enter_context(mock.patch.object(F, function, watched))
        model(**architectures.batch(name, torch.Generator().manual_seed(0)))
    return found
