"""Reads single tensors from .npy and .pt files, with no framework and without running any code."""

import warnings
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.pickles import PickledTensor
from trainprobe.formats.torch_archives import TorchArchive, is_torch_file, reading
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.store.files import opened

SUFFIXES = (".npy", ".pt", ".pth")


def read_tensor(path: Path) -> NDArray[Any]:
    with reading(path, "a tensor", "Save one dense tensor with torch.save or numpy.save."):
        with opened(path) as file:
            start = file.read(32)
        if start.startswith(b"\x93NUMPY"):
            return _read_npy(path)
        if not is_torch_file(start):
            raise ValueError("it is neither a .npy file nor one that torch.save wrote")
        archive = TorchArchive(path, keep_others=False)
        if not isinstance(archive.contents, PickledTensor):
            found = f"it holds an object of type {type(archive.contents).__name__}, not one tensor"
            is_checkpoint = isinstance(archive.contents, dict)
            raise ValueError(
                found + "; checkpoints are for `trainprobe diff-weights`" * is_checkpoint
            )
        return archive.load(archive.contents, verify=True)


def map_npy(path: Path) -> NDArray[Any]:
    """Use it within `reading`."""
    with opened(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the compiler that reads the header
        try:
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except (SyntaxError, TokenError):
            raise ValueError("its header is damaged") from None


def _read_npy(path: Path) -> NDArray[Any]:
    array = map_npy(path)
    if array.dtype.kind == "V" and array.itemsize == 2 and not array.dtype.names:
        return array.view(np.dtype(numpy_dtype("bfloat16")))  # NumPy has no name for it
    if array.dtype.kind not in "biufc":
        raise ValueError(f"its elements are {array.dtype}, not numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
