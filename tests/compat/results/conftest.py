import csv
import json

import openpyxl
import pytest

from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main

SAMPLES = SHARED_SAMPLES / "msprobe"
_COLOURS = {"FFFF0000": "red", "FFFFFF00": "yellow"}


class Finished:
    """A command that has run, and the folder of its results."""

    def __init__(self, code, printed, folder):
        self.code, self.out, self.err, self.folder = code, printed.out, printed.err, folder

    def file(self, pattern):
        assert self.code == 0, self.err
        (path,) = self.folder.glob(pattern)
        return path

    def json(self, pattern):
        return json.loads(self.file(pattern).read_text())

    def table(self, pattern="*compare_result*", sheet=None):
        return read_table(self.file(pattern), sheet)


def read_table(path, sheet=None):
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
    book = openpyxl.load_workbook(path)
    header, *rows = (book[sheet] if sheet else book.worksheets[0]).iter_rows()
    return [
        {h.value: "" if c.value is None else str(c.value) for h, c in zip(header, row, strict=True)}
        | {"highlight": _COLOURS.get(row[0].fill.fgColor.rgb, "")}
        for row in rows
    ]


@pytest.fixture
def table_of():
    return read_table


@pytest.fixture
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("needs msprobe's sample files in ../shared/samples/msprobe")
    return SAMPLES


@pytest.fixture
def msprobe(tmp_path_factory, capsys):
    def run(*arguments, output=None):
        folder = output or tmp_path_factory.mktemp("results")
        code = main(["msprobe", *map(str, arguments), "-o", str(folder)])
        return Finished(code, capsys.readouterr(), folder)

    return run


@pytest.fixture
def tensor():
    def describe(high=1.0, shape=(2, 3), dtype="torch.float32", **more):
        statistics = {"Max": high, "Min": -1.0, "Mean": 0.25, "Norm": 2.0, "requires_grad": False}
        return {"type": "torch.Tensor", "dtype": dtype, "shape": list(shape), **statistics, **more}

    return describe


@pytest.fixture
def call():
    def describe(*values, **keywords):
        """The last value is the output."""
        return {"input_args": values[:-1], "input_kwargs": keywords, "output": values[-1:]}

    return describe


@pytest.fixture
def write_dump(tmp_path):
    def write(name, entries, task="statistics", parents=None, where="step0/rank0"):
        folder = tmp_path / name / where
        folder.mkdir(parents=True)
        header = {"task": task, "level": "mix", "framework": "pytorch", "dump_data_dir": None}
        (folder / "dump.json").write_text(json.dumps(header | {"data": entries}))
        if parents:
            (folder / "construct.json").write_text(json.dumps(parents))
        return folder / "dump.json"

    return write
