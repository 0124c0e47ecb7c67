"""Writes a tensor as the .pt file that msprobe reads."""

from pathlib import Path
from typing import BinaryIO

import torch

from trainprobe.store.atomic import atomic_output

_save = torch.save  # before it is patched


def write_tensor(tensor: torch.Tensor, file: BinaryIO) -> None:
    _save(tensor.cpu(), file)


def save_tensor(tensor: torch.Tensor, path: Path) -> None:
    with atomic_output(path) as scratch, scratch.open("wb") as file:
        write_tensor(tensor, file)
