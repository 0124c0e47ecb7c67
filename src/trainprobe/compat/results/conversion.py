"""The `parse` of msprobe 26: converts between .npy and .pt files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.compat.results.reports import Claim, Report
from trainprobe.formats.tensor_files import SUFFIXES, read_tensor
from trainprobe.numerics.casts import are_equal
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import output_folder
from trainprobe.store.tensors import write_npy

KERNEL_DUMPS = "Kernel dumps need Ascend's own converter: run msprobe on them."


def convert(source: Path, kind: str, output: Path, claim: Claim) -> Report:
    found = sorted(source.rglob("*")) if source.is_dir() else [source]
    found = [path for path in found if (path.is_file() and not path.is_symlink()) or path == source]
    tensors = [path for path in found if path.suffix.lower() in SUFFIXES]
    if not source.exists() or not tensors:
        problem = "holds no .npy or .pt file" if source.exists() else "does not exist"
        raise TrainprobeError(f"{source} {problem}. {KERNEL_DUMPS}")
    report, widened = Report(), 0
    base = source if source.is_dir() else source.parent
    targets = [(output / path.relative_to(base)).with_suffix(f".{kind}") for path in tensors]
    if len(set(targets)) < len(targets) or {*map(Path.resolve, tensors)} & {
        *map(Path.resolve, targets)
    }:
        raise TrainprobeError(
            f"converting {source} would write one tensor's file over another. "
            "Choose another folder with -o, or convert the files one by one."
        )
    sources = dict(zip(targets, tensors, strict=True))
    claim(*targets, is_ours=lambda target: _hold_one_tensor(sources[target], target))
    for path, target in zip(tensors, targets, strict=True):
        array = read_tensor(path)
        output_folder(output, *path.relative_to(base).parent.parts)
        if kind == "pt":
            _write_pt(array, target)
        else:
            write_npy(array, target, is_marked=True)
        widened += kind != "pt" and array.dtype.name.startswith(("bfloat", "float8"))
        report.files.append(target)
    if widened:
        report.notes.append(f"NumPy has no bfloat16 or fp8, so {widened:,} files hold float32")
    if others := [path for path in found if path.suffix.lower() not in (*SUFFIXES, ".json")]:
        left = f"{len(others):,} other files, such as {others[0].name}, were not converted"
        report.notes.append(f"{left}. {KERNEL_DUMPS[:-1]}")
    return report


def _hold_one_tensor(source: Path, target: Path) -> bool:
    """Then nothing is lost, whoever has converted it."""
    try:
        a, b = read_tensor(source), read_tensor(target)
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
    save_tensor(as_tensor(np.array(array)), path)
