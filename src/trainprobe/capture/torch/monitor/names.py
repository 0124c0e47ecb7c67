"""Finds and names the models and optimizers of a training, through their wrappers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from trainprobe.capture.module_tree import joined
from trainprobe.capture.torch.models import living_modules
from trainprobe.capture.torch.stacks.wrappers import wrappers_updated_by
from trainprobe.capture.torch_base import private
from trainprobe.schema.run import WRAPPER_NAMES


def named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Wrappers are left out of paths, and not listed. Several models are numbered."""
    seen: set[int] = set()

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if id(module) not in seen:
            seen.add(id(module))
            children = list(module.named_children())
            if len(children) == 1 and children[0][0] in WRAPPER_NAMES:
                if not any(True for _ in private.own_tensors(module, False)):
                    yield from walk(path, children[0][1])
                    return
            yield path, module
            for name, child in children:
                yield from walk(joined(path, name), child)

    for number, model in enumerate(models):
        yield from walk(str(number) if len(models) > 1 else "", model)


def named_parameters(
    models: Sequence[nn.Module], buffers: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Or the buffers. A tied weight has its first name."""
    seen: set[int] = set()
    for path, module in named_modules(models):
        for name, tensor in private.own_tensors(module, buffers):
            if tensor is not None and id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                seen.add(id(tensor))
                yield joined(path, name), tensor


def are_replicated(models: Sequence[nn.Module]) -> bool:
    wrappers = (m for m in models if isinstance(m, nn.parallel.DistributedDataParallel))
    return any(wrapper.process_group.size() > 1 for wrapper in wrappers)


def owners_of(optimizer: Any, trainer: Any) -> list[nn.Module]:
    """The outermost modules that hold an optimizer's parameters, or masters of them."""
    if isinstance(trainer, nn.Module):  # DeepSpeed's engine
        return [trainer]
    tensors = [p for group in optimizer.param_groups for p in group["params"]]
    wanted = {id(p): at for at, p in enumerate(tensors)}
    modules = list(living_modules())
    inner = {id(child) for module in modules for child in module.children()}
    if wrappers := wrappers_updated_by(tensors, (m for m in modules if id(m) not in inner)):
        return wrappers
    shares = []
    for root in (module for module in modules if id(module) not in inner):
        ids = {id(x) for p in root.parameters() for x in (p, getattr(p, "main_param", None))}
        if held := sorted(wanted[number] for number in ids & wanted.keys()):
            shares.append((held, root))
    chosen, taken = [], set[int]()
    for held, root in sorted(shares, key=lambda share: -len(share[0])):
        if not taken.issuperset(held):
            taken.update(held)
            chosen.append((held[0], root))
    return [root for _, root in sorted(chosen, key=lambda each: each[0])]
