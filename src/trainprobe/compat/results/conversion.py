"""The `parse` of msprobe 26: converts kernel dumps, .npy and .pt files."""

from functools import partial
from pathlib import Path

from trainprobe.compat.results.kernel_conversion import convert_kernels
from trainprobe.compat.results.reports import Claim, Report
from trainprobe.compat.results.tensor_output import Output, write_tensors
from trainprobe.formats.cann.folders import kernel_files
from trainprobe.formats.tensor_files import SUFFIXES, read_tensor
from trainprobe.schema.errors import TrainprobeError


def convert(source: Path, kind: str, output: Path, claim: Claim) -> Report:
    if kernel_files(source):
        return convert_kernels(source, kind, output, claim)
    found = sorted(source.rglob("*")) if source.is_dir() else [source]
    found = [path for path in found if (path.is_file() and not path.is_symlink()) or path == source]
    tensors = [path for path in found if path.suffix.lower() in SUFFIXES]
    if not source.exists() or not tensors:
        problem = "holds nothing to convert" if source.exists() else "does not exist"
        raise TrainprobeError(f"{source} {problem}. Give kernel dumps, or .npy or .pt files.")
    base = source if source.is_dir() else source.parent
    names = [path.relative_to(base).with_suffix(f".{kind}") for path in tensors]
    targets = {(output / name).resolve() for name in names}
    if len(set(names)) < len(names) or targets.intersection(map(Path.resolve, tensors)):
        raise TrainprobeError(
            f"converting {source} would write one tensor's file over another. "
            "Choose another folder with -o, or convert the files one by one."
        )
    loads = (partial(read_tensor, path) for path in tensors)
    report = write_tensors(list(map(Output, names, loads)), output, claim)
    if others := [path for path in found if path.suffix.lower() not in (*SUFFIXES, ".json")]:
        left = f"{len(others):,} other files, such as {others[0].name}, were not converted"
        report.notes.append(left)
    return report
