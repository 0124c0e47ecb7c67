import csv
import math

import numpy as np
import openpyxl
import polars
import pytest

from support.toy import train
from trainprobe.cli.main import main
from trainprobe.report import tables, workbooks
from trainprobe.report.own_files import REPORT, kind_of_own

TEXTS = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", "\uff0b1", "\uff0d1", "\uff201", " =1", "\t=1"]
COLUMNS = {"name": str, "number": float}


def write(path, rows):
    with tables.table_writer(path, COLUMNS) as add_row:
        for row in rows:
            add_row(row)
    return path


def test_csv_text_cannot_be_a_formula(tmp_path):
    path = write(tmp_path / "t.csv", [[text, -1.5] for text in [*TEXTS, "模块"]])
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert rows == [[f"'{text}", "-1.5"] for text in TEXTS] + [["模块", "-1.5"]]


def test_xlsx_text_stays_text_and_sheets_split(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "EXCEL_ROWS", 5)
    book = openpyxl.load_workbook(
        write(tmp_path / "t.xlsx", [[text, float("nan")] for text in TEXTS])
    )
    assert [sheet.max_row for sheet in book] == [5, 5, 3]
    assert {sheet["A1"].value for sheet in book} == {"name"}
    cells = [row[0] for sheet in book for row in sheet.iter_rows(min_row=2)]
    assert [cell.value for cell in cells] == TEXTS and {cell.data_type for cell in cells} == {"s"}


def test_parquet_keeps_every_row_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_ROW_GROUP", 3)
    rows = [(f"={index}", None if index == 4 else index / 2) for index in range(40)]
    assert polars.read_parquet(write(tmp_path / "t.parquet", rows)).rows() == rows


def test_parquet_keeps_nan_inf_and_empty_text(tmp_path):
    rows = [("", math.inf), (None, -math.inf), ("模块\n", math.nan), ("a", np.float32(0.5))]
    found = polars.read_parquet(write(tmp_path / "t.parquet", rows)).rows()
    assert str(found) == str([*rows[:3], ("a", 0.5)])
    assert polars.read_parquet(write(tmp_path / "t.parquet", [])).columns == list(COLUMNS)


def test_own_parquet_files_are_known_also_from_0_1_0_and_damaged_ones_are_not(tmp_path, capfd):
    path, columns = tmp_path / "t.parquet", ["reference", "suspect", "result", "explained"]
    with tables.table_writer(path, dict.fromkeys(columns, str)) as add_row:
        add_row(columns)
    assert kind_of_own(path) == REPORT
    for names, kind in (columns[1:], None), (columns, REPORT):
        polars.DataFrame({name: ["a"] for name in names}).write_parquet(path)
        assert kind_of_own(path) == kind
    for size in 4, 40:
        path.write_bytes(path.read_bytes()[:size].ljust(size, b"\xff"))
        assert kind_of_own(path) is None
    assert not capfd.readouterr().err


def test_failed_writing_keeps_the_old_file(tmp_path):
    path = write(tmp_path / "t.csv", [["old", 1.0]])
    with pytest.raises(ZeroDivisionError):
        write(path, ([str(1 / n), 0.0] for n in (1, 0)))
    assert "old" in path.read_text() and list(tmp_path.iterdir()) == [path]


def test_commands_write_full_tables(tmp_path):
    reference = train(tmp_path / "a", tensors="blocks.1")
    suspect = train(
        tmp_path / "b", lambda m: setattr(m.blocks[1].norm, "eps", 0.1), tensors="blocks.1"
    )
    files = [tmp_path / f"all.{kind}" for kind in ("csv", "xlsx", "parquet")]
    flags = [word for file in files for word in (f"--{file.suffix[1:]}", str(file))]
    assert main(["compare", str(reference), str(suspect), *flags]) == 1
    table = polars.read_parquet(files[2])
    assert len(polars.read_csv(files[0], infer_schema=False)) == len(table)
    assert openpyxl.load_workbook(files[1], read_only=True).active.max_row == len(table) + 1
    cause = table.filter(result="cause").row(0, named=True)
    assert (cause["module"], cause["op"]) == ("blocks.1.norm", "aten.native_layer_norm")
    assert cause["error"] == pytest.approx(cause["distance"] / cause["reference_norm"], rel=0.4)
    assert {"identical", "follows"} <= set(table["result"])

    assert main(["export", str(suspect), "-o", str(tmp_path / "run.parquet")]) == 0
    weight = polars.read_parquet(tmp_path / "run.parquet").filter(
        module="blocks.0.norm", op="weight"
    )
    assert weight.select("shape", "min", "max").row(0) == ("[32]", 1.0, 1.0)


def test_a_causes_error_is_never_called_rounding(tmp_path):
    reference = train(tmp_path / "a")
    suspect = train(
        tmp_path / "b", lambda m: setattr(m.blocks[0].norm, "eps", 0.5), precision="bf16"
    )
    main(["compare", str(reference), str(suspect), "--parquet", str(tmp_path / "all.parquet")])
    table = polars.read_parquet(tmp_path / "all.parquet")
    for step in 0, 1:
        assert 0 < table.filter(result="rounding", step=step)["error"].max() < 0.05
        assert table.filter(result="follows", step=step)["error"].max() > 0.1
