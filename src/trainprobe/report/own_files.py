"""Knows the files that trainprobe wrote by their contents, so that a copy is known too."""

import re
import zipfile
from pathlib import Path
from typing import BinaryIO

from trainprobe.store.atomic import JSON_END
from trainprobe.store.databases import APPLICATION_ID
from trainprobe.store.files import open_plain
from trainprobe.store.tensors import NPY_START

REPORT = "report"  # no command reads it
DATA = "data"  # it may be another command's input

_START_BYTES = 8192  # a database's schema lies in its first page
# The first columns of each table.
_TABLES = {
    ("rank", "step", "call", "phase", "module", "op", "file"): REPORT,
    ("rank", "step", "call", "equal_calls"): REPORT,
    ("step", "phase", "module", "op", "tensor", "occurrence"): REPORT,
    ("key", "reference_key", "item", "step"): REPORT,
    ("level", "topic", "name", "A", "B"): REPORT,
    ("reference", "suspect", "result", "explained"): REPORT,
    ("step", "device", "start_ns", "end_ns", "launch_ns"): DATA,
    # These have the vendor's columns. Its files lack the byte order mark and the quotes.
    ("Rank", "Device_id", "Step", "Computing"): DATA,
    ("Device_id", "Step", "Computing"): DATA,
    ("full_kernel_name", "MFLOPs(10^6 cube)"): DATA,
    ("Name", "Size(KB)", "Allocation Time(us)", "Release Time(us)", "Duration(us)", ""): DATA,
    ("Component", "Timestamp(us)", "Total Allocated(MB)", "Total Reserved(MB)", ""): DATA,
}
_STARTS = {
    rb'<!doctype html>\n<html lang="en">.{0,1500} - trainprobe</title>\n<style>': REPORT,
    rb'"""Runs one operator on stored inputs': REPORT,
    rb"SQLite format 3\0.*CREATE TABLE NpuOpMemRaw \(operator, addr, size, timestamp": DATA,
    rb"SQLite format 3\0.*CREATE TABLE incidents \(position INTEGER PRIMARY KEY, step,": REPORT,
    rb"SQLite format 3\0.{52}" + re.escape(APPLICATION_ID.to_bytes(4, "big")): REPORT,
    rb'\{"mergedByTrainprobe":true': DATA,
    rb'\{\r?\n "step\d*": \{\r?\n  "p2p": |\{\r?\n "cube_FLOPs": ': DATA,  # the vendor indents more
    rb'\{\n "version": \d+,\n "(world_size|moment|packages)": ': DATA,  # a configuration
    rb'.{8}\{("(input|expected|allowed)\.[^"]*":\{[^{}]*\},?)+\}': REPORT,  # a reproducer's tensors
    re.escape(NPY_START): DATA,
}
# A SchemaElement in Thrift's compact form: its type, that it is optional, and its name's length.
_PARQUET_COLUMN = re.compile(rb"\x15.\x25\x02\x18([\x01-\x7f])", re.DOTALL)
_LEDGER = re.compile(rb'\{"version":\d+,"started":[\d.e+-]+,"device":')


def kind_of_own(path: Path, for_report: bool = False) -> str | None:
    """REPORT or DATA, or None for anyone else's file and for one that cannot be read.

    `check` replaces its results inside the run that it reads, but no report takes their place.
    """
    try:
        with open_plain(path) as file:
            start = file.read(_START_BYTES)
            file.seek(max(file.seek(0, 2) - len(JSON_END), 0))
            if start[:1] == b"{" and file.read() == JSON_END.encode():
                return REPORT
            if start.startswith(b"PAR1"):
                return _of_table(_parquet_columns(file))
        if start.startswith(b"PK"):
            return _of_archive(path)
    except (OSError, zipfile.BadZipFile, RuntimeError, ValueError):
        return None
    if _LEDGER.match(start):
        return DATA if for_report else REPORT
    if header := re.match(rb'\xef\xbb\xbf"([^\r\n]*)("\r\n|$)', start):
        return _of_table(header[1].decode(errors="replace").split('","'))
    return next((kind for sign, kind in _STARTS.items() if re.match(sign, start, re.DOTALL)), None)


def _of_table(columns: list[str]) -> str | None:
    given = (*columns, "")  # "" stands for the end of the header
    return next((kind for first, kind in _TABLES.items() if given[: len(first)] == first), None)


def _parquet_columns(file: BinaryIO) -> list[str]:
    """Finds the names in the footer, since Arrow's reader panics on a damaged one."""
    end = file.seek(-8, 2)
    file.seek(max(end - int.from_bytes(file.read(4), "little"), 0))
    footer = file.read(_START_BYTES)
    names = (footer[m.end() : m.end() + m[1][0]] for m in _PARQUET_COLUMN.finditer(footer))
    return [name.decode(errors="replace") for name in names]


def _of_archive(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(re.fullmatch(r"trainprobe/rank\d+\.setup\.json", name) for name in names):
            return DATA
        # A spreadsheet program that saves a workbook moves its text into this member.
        if "xl/workbook.xml" not in names or "xl/sharedStrings.xml" in names:
            return None
        with archive.open("xl/workbook.xml") as file:
            book = file.read(_START_BYTES)
        if b'<sheet name="trainprobe"' in book:
            return REPORT
        if b'<sheet name="values 1"' not in book or "xl/worksheets/sheet1.xml" not in names:
            return None
        with archive.open("xl/worksheets/sheet1.xml") as file:
            cells = re.findall(rb"<t>([^<]*)</t>", file.read(_START_BYTES))
        return _of_table([cell.decode(errors="replace") for cell in cells])
