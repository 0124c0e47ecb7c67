"""The one reader of CSV files and workbooks."""

import zipfile

import openpyxl
import pytest

from trainprobe.formats.tables import TableReader, read_records
from trainprobe.schema.errors import TrainprobeError

RECORDS = [{"apiname": "a", "value": "=1"}, {"apiname": "权重", "value": ""}]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_titles_blank_rows_and_repeated_headers_are_left_out(tmp_path, delimiter, encoding):
    content = "Results\n\nAPI Name,Value\na, '=1\n,\nAPI Name,Value\n权重\n"
    (path := tmp_path / "a.csv").write_text(content.replace(",", delimiter), encoding)
    assert list(read_records(path, "api name")) == RECORDS


def test_errors_give_the_line_in_the_file(tmp_path):
    (path := tmp_path / "a.csv").write_text('Title\nname,x\n"a\nb",1\nc,2')
    reader = TableReader(path, ["name"], "Mend it.")
    seen = [(str(reader.error("bad")), reader.has_line_end) for _ in reader]
    assert seen == [(f"{path}, line {n}: bad. Mend it.", n < 5) for n in (2, 3, 5)]


def test_zeros_pad_a_text_or_mark_damage(tmp_path):
    (path := tmp_path / "a.csv").write_text("name,x\na\0\0,1\n\0\0")
    assert list(TableReader(path, ["name"], ""))[1:] == [["a", "1"], ["\ufffd\ufffd"]]


def workbook(path, change=lambda xml: xml):
    book = openpyxl.Workbook()
    for row in ["Results"], ["API Name", "Value"], ["a", "'=1"], ["权重"]:
        book.active.append(row)
    book.save(plain := path.with_name("plain.xlsx"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if "sheet1" in name else old.read(name))
    return path


def test_a_workbook_s_claimed_size_takes_no_memory(tmp_path):
    path = workbook(tmp_path / "a.xlsx", lambda xml: xml.replace(b"A1:B4", b"A1:XFD1048576"))
    assert list(read_records(path, "API Name")) == RECORDS
    with pytest.raises(TrainprobeError, match="Save it as CSV"):
        list(TableReader(path, ["API Name"], ""))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda xml: xml + b" " * (32 << 20), "would unpack to"),
        (lambda xml: xml.replace(b'<row r="4"', b'<row r="999999999999"'), "over 1,048,576 rows"),
        (lambda xml: xml[:-200], "is damaged"),
    ],
)
def test_damaged_workbooks_are_refused(tmp_path, change, message):
    with pytest.raises(TrainprobeError, match=message):
        list(read_records(workbook(tmp_path / "a.xlsx", change), "API Name"))
