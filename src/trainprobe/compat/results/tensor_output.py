"""Writes converted tensors as .npy or .pt files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.compat.results.reports import Claim, Report
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.numerics.casts import are_equal
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import output_folder
from trainprobe.store.tensors import write_npy


class Output(NamedTuple):
    name: Path  # within the folder. Its ending decides the format.
    load: Callable[[], NDArray[Any]]


def write_tensors(tensors: list[Output], folder: Path, claim: Claim) -> Report:
    by_target = {folder / each.name: each for each in tensors}
    claim(*by_target, is_ours=lambda target: _holds(target, by_target[target]))
    report, widened = Report(), 0
    for target, (name, load) in by_target.items():
        array = load()
        output_folder(folder, *name.parent.parts)
        if name.suffix == ".pt":
            _write_pt(array, target)
        else:
            write_npy(array, target, is_marked=True)
            widened += array.dtype.name.startswith(("bfloat", "float8"))
        report.files.append(target)
    if widened:
        report.notes.append(f"NumPy has no bfloat16 or fp8, so {widened:,} files hold float32")
    return report


def _holds(target: Path, tensor: Output) -> bool:
    """Then nothing is lost, whoever has converted it."""
    try:
        a, b = tensor.load(), read_tensor(target)
    except TrainprobeError:
        return False
    return a.shape == b.shape and are_equal(a, b)


def _write_pt(array: NDArray[Any], path: Path) -> None:
    try:
        from trainprobe.compat.pt_files import save_tensor
        from trainprobe.replay.torch.kernel import as_tensor
    except ImportError:
        raise TrainprobeError(
            "writing .pt files needs PyTorch. Install it with `pip install torch`, or use -t npy."
        ) from None
    save_tensor(as_tensor(np.array(array, order="C")), path)
