import itertools

import pytest
import torch
from safetensors.torch import save_file

from support.checks import command


@pytest.fixture
def diff(tmp_path, capsys):
    """Runs the command on paths, or on dictionaries of tensors that it saves first."""
    numbers = itertools.count()

    def stored(side):
        if not isinstance(side, dict):
            return side
        path = tmp_path / f"side{next(numbers)}.safetensors"
        save_file({name: x.detach().contiguous().clone() for name, x in side.items()}, path)
        return path

    return lambda a, b, *more: command(capsys, "diff-weights", stored(a), stored(b), *more)


@pytest.fixture
def weights():
    """A small decoder with grouped queries: four heads of queries, two of keys and values."""
    torch.manual_seed(0)
    found = {"embed.weight": torch.randn(40, 16), "norm.weight": torch.ones(16)}
    shapes = {"q": (16, 16), "k": (8, 16), "v": (8, 16), "o": (16, 16)}
    shapes |= {"gate": (24, 16), "up": (24, 16), "down": (16, 24)}
    for layer in range(4):
        for name, shape in shapes.items():
            found[f"layers.{layer}.{name}.weight"] = torch.randn(shape) * 0.02
        for name in "qkv":
            found[f"layers.{layer}.{name}.bias"] = torch.zeros(shapes[name][0])
        found[f"layers.{layer}.norm.weight"] = torch.ones(16)
    return found
