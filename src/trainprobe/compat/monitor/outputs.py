"""Where the monitors' rows go: CSV files that grow step by step, and TensorBoard."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trainprobe.report.tables import as_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import own_file, protect


def append_rows(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], encoding: str = "utf-8"
) -> None:
    """The file is closed after each step, so that a killed job leaves them all."""
    with open(path, "a", -1, encoding, "backslashreplace", newline="", opener=own_file) as file:
        plain = csv.writer(file, lineterminator="\n")
        quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        if not file.tell():
            plain.writerow(header)
        for row in rows:
            # In some locales, a spreadsheet starts a new cell at a bare semicolon.
            is_risky = any(isinstance(cell, str) and (";" in cell or "\t" in cell) for cell in row)
            (quoting if is_risky else plain).writerow(map(as_text, row))


def summary_writer(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise TrainprobeError(
            "this output needs PyTorch and TensorBoard. Run `pip install torch tensorboard`."
        ) from None
    writer = SummaryWriter(str(folder))
    protect(folder)
    return writer
