"""What replay needs of PyTorch's private interface, and of its global state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch


def find_operator(name: str, overload: str) -> Any:
    namespace, _, short = name.partition(".")
    with suppress(AttributeError, RuntimeError, TypeError, ValueError):
        # Asking for the schema first keeps a name such as `load_library` from finding a method.
        torch._C._get_schema(f"{namespace}::{short}", overload)
        found = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
        return found if isinstance(found, torch._ops.OpOverload) else None
    return None


def returned_arguments(schema: Any) -> dict[str, str]:
    """For each result that is an argument written in place, that argument's name."""
    written = {
        frozenset(argument.alias_info.before_set): argument.name
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    }
    names = {}
    for index, result in enumerate(schema.returns):
        if result.alias_info and (argument := written.get(frozenset(result.alias_info.before_set))):
            names["out" if len(schema.returns) == 1 else result.name or f"out{index}"] = argument
    return names


def runs_on_cpu(operator: Any) -> bool:
    """It has a kernel for the CPU, or one for all devices that is written in Python."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    in_python = name in getattr(torch._library.custom_ops, "OPDEFS", ())
    return has_kernel(name, "CPU") or (in_python and has_kernel(name, "CompositeExplicitAutograd"))


def _generators(device: str) -> list[torch.Generator]:
    place = torch.device(device)
    own = getattr(getattr(torch, place.type, None), "default_generators", None) or ()
    return [torch.default_generator, *own[place.index or 0 :][:1]]


def random_state(device: str) -> list[object]:
    own = [generator.get_state().numpy().tobytes() for generator in _generators(device)]
    return [*own, random.getstate(), _comparable(np.random.get_state(legacy=False))]


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


@contextmanager
def host_random_state_kept() -> Iterator[None]:
    """Python's and NumPy's global generators, which a custom operator may draw from."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        if random.getstate() != python:
            random.setstate(python)
        if _comparable(np.random.get_state(legacy=False)) != _comparable(numpy):
            np.random.set_state(numpy)


@contextmanager
def random_state_kept(device: str) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            # Only if it has moved: another thread's draws are not ours to undo for nothing.
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)


def collectives_so_far() -> int:
    """Over all process groups. It shows whether a custom operator communicates."""
    total = 0
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
        for group in groups:
            with suppress(RuntimeError, AttributeError):
                total += group._get_sequence_number_for_group()
    return total


def allow_reduced_precision(reduced: tuple[str, ...]) -> None:
    """As the recorded run did. For a worker only: it changes the whole process."""
    torch.backends.cuda.matmul.allow_tf32 = "cuda.matmul" in reduced
    torch.backends.cudnn.allow_tf32 = "cuda.conv" in reduced
    for family in "matmul", "conv":
        if switch := getattr(getattr(torch, "npu", None), family, None):
            switch.allow_hf32 = f"npu.{family}" in reduced
