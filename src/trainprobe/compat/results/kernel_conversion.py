"""Converts CANN's kernel dumps, for `parse -d` and for `dc` and `cad` at the prompt."""

import hashlib
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainprobe.compat.results.reports import Claim, Report
from trainprobe.compat.results.tensor_output import Output, write_tensors
from trainprobe.formats.cann import layouts
from trainprobe.formats.cann.files import Orders, Stored, read_kernel_file
from trainprobe.formats.cann.folders import find_cann_dump, kernel_files
from trainprobe.formats.cann.names import MAPPING, UNCONVERTED, Named, read_mapping
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.atomic import write_text
from trainprobe.store.files import output_folder

FORMATS = ("STORED", *(name.upper() for name in layouts.NAMES.values()))
_MAX_NAME_BYTES = 200  # leaves room for the name of a file that is being written


def convert_kernels(
    source: Path, kind: str, output: Path, claim: Claim, form: str = "", by_kernel: bool = False
) -> Report:
    """Without `form`, layouts are undone. `by_kernel` is `cad`'s order of folders."""
    problems: list[str] = []
    files = [each for each in kernel_files(source, problems) if not each.is_overflow_report]
    if not files:
        problem = "holds no tensors of a kernel dump" if source.exists() else "does not exist"
        raise TrainprobeError(f"{source} {problem}. Give a file or a folder that CANN has written.")
    folders = _by_kernel(source) if by_kernel else _as_in(source.resolve(), files)
    tensors, remarks = list[Output](), Counter[str]()
    long_names: dict[Path, dict[str, str]] = defaultdict(dict)
    orders, failures = Orders(), dict[Path, str]()
    for file in sorted(files, key=lambda each: each.time):
        try:
            own = map(orders.completed, read_kernel_file(file.path).tensors)
            found = [(each, *_in_form(each, form)) for each in own]
        except TrainprobeError as error:
            if len(files) == 1:
                raise
            problems.append(failures.setdefault(file.path, str(error).rpartition(". ")[0]))
            continue
        for stored, array, remark in found:
            shape = f".{'x'.join(map(str, array.shape))}" * bool(form)
            name = f"{file.full_name.removesuffix('.bin')}.{stored.name}{shape}.{kind}"
            if len(name.encode()) > _MAX_NAME_BYTES:
                full, name = name, f"{_digest(name)}.{kind}"
                long_names[output / folders[file.path]][name] = full
            tensors.append(Output(folders[file.path] / name, partial(_load, stored, form)))
            remarks[remark] += 1
    if problems and not tensors:
        raise TrainprobeError(f"{problems[0]}. Copy the dump again, or dump again.")
    report = write_tensors(tensors, output, claim)
    for folder, names in long_names.items():
        lines = (f"{short},{full}\n" for short, full in (read_mapping(folder) | names).items())
        report.files.append(write_text(folder / MAPPING, "".join(lines)))
    report.notes += [f"{count:,} tensors {text}" for text, count in remarks.items() if text]
    for file in files:
        mark = folders[file.path] / f"{_digest(file.full_name)}{UNCONVERTED}"
        if file.path in failures:
            output_folder(output, *mark.parent.parts)
            write_text(output / mark, f"{printable(failures[file.path])}\n")
        else:
            (output / mark).unlink(missing_ok=True)
    if problems:
        raise TrainprobeError(
            f"{len(problems):,} files were not converted: {problems[0]}. The others are in "
            f"{output}. Copy the dump again, or dump again."
        )
    return report


def _load(stored: Stored, form: str) -> NDArray[Any]:
    return _in_form(stored, form)[0]


def _in_form(stored: Stored, form: str) -> tuple[NDArray[Any], str]:
    """With what is to be said, if it cannot have that form."""
    if not stored.is_decoded:
        return stored.as_stored(), f"of the dtype {stored.dtype} are written as bytes"
    if form in ("STORED", stored.layout.upper()):
        return stored.as_stored(), ""
    plain = stored.plain()
    if not plain.is_undone:
        return plain.array, f"in the layout {stored.layout} are written as stored"
    remark = layouts.GUESSED * plain.is_guess
    if form in ("", "ND"):
        return plain.array, remark
    if form == "FRACTAL_Z" and len(plain.order) == 4:
        return layouts.as_fractal_z(plain), remark
    if sorted(form) == sorted(plain.order):
        return layouts.reordered(plain, form), remark
    return plain.array, f"cannot be put into {form}, and are written as ND"


def _as_in(source: Path, files: list[Named]) -> dict[Path, Path]:
    base = source if source.is_dir() else source.parent
    return {each.path: each.path.parent.relative_to(base) for each in files}


def _by_kernel(source: Path) -> dict[Path, Path]:
    """msprobe's order would mix the devices and steps of a whole dump, so those get folders."""
    dump, folders = find_cann_dump(source), {}
    for rank, steps in dump.by_rank.items() if dump else ():
        for step, files in steps.items():
            is_one = dump and len(dump.by_rank) == len(steps) == 1
            above = Path() if is_one else Path(f"rank_{rank}", "model", "0", str(step))
            for each in files:
                is_fit = len(each.name.encode()) <= _MAX_NAME_BYTES
                name = each.name if is_fit else _digest(each.name)
                folders[each.path] = above / name / str(each.time)
    return folders


def _digest(name: str) -> str:
    return f"{int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], 'little'):020}"
