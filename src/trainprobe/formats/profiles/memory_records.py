"""Decodes msprof's binary records of operators' memory."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats.profiles.blocks import blocks_of
from trainprobe.formats.text import read_text
from trainprobe.numerics.intervals import Times
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import USAGE, Capture, Table
from trainprobe.store.files import opened, read_bounded

SIZE, MAGIC = 256, 0x5A5A
RECORD = np.dtype(
    [
        *(
            ("magic", "<u2"),
            ("level", "<u2"),
            ("type", "<u4"),
            ("thread", "<u4"),
            ("length", "<u4"),
        ),
        *(("count", "<u8"), ("address", "<u8"), ("size", "<i8"), ("operator", "<u8")),
        *(("allocated", "<u8"), ("reserved", "<u8"), ("device", "<u4"), ("device_type", "<u4")),
    ]
)
_USED, _HEADER = RECORD.itemsize, 16
_BLOCK = 1 << 19  # stays in the cache between the check and the copy
_MAX_CLOCK_FILE = 16 << 20
# The magic, a level, a small type, a thread, and a payload that fits.
_START = re.compile(rb"(?=ZZ....\0\0....[\x01-\xe8]\0\0\0)", re.DOTALL)
_SLICE = re.compile(r"(aging|unaging)\.additional\.(task_memory_info|hash_dic)\.slice_(\d{1,9})")


def slices_in(folder: Path, kind: str) -> dict[str, dict[int, Path]]:
    streams: dict[str, dict[int, Path]] = defaultdict(dict)
    for path in folder.iterdir() if folder.is_dir() else ():
        if (match := _SLICE.fullmatch(path.name)) and match[2] == kind:
            streams[match[1]][int(match[3])] = path
    return {name: dict(sorted(slices.items())) for name, slices in sorted(streams.items())}


def decode_records(folder: Path) -> tuple[Table, int]:
    """The records of both streams, merged by time, and the number of bytes that were lost."""
    streams = slices_in(folder, "task_memory_info")
    paths = (path for slices in streams.values() for path in slices.values() if path.is_file())
    decoder = _Decoder(sum(path.stat().st_size for path in paths))
    for slices in streams.values():
        for number, path in slices.items():
            if number - 1 not in slices:  # no record goes on across a missing slice
                decoder.end_stream()
            for block in _blocks(path):
                decoder.feed(block)
        decoder.end_stream()
    records = decoder.rows[: decoder.count].view(RECORD)
    if len(streams) > 1:
        records = records[np.argsort(records["count"], kind="stable")]
    return records, decoder.lost


def _blocks(path: Path) -> Iterator[bytes]:
    with opened(path) as file:
        while block := file.read(_BLOCK):
            yield block


class _Decoder:
    def __init__(self, total: int) -> None:
        self.rows = np.empty(total // SIZE + 1, f"V{_USED}")
        self.count = self.lost = 0
        self._rest = b""

    def feed(self, block: bytes, is_last: bool = False) -> None:
        """A record counts once the next one is seen to begin where it should."""
        data, at = self._rest + block, 0
        while len(data) - at >= SIZE + _HEADER * (not is_last):
            if not _START.match(data, at):
                found = _START.search(data, at)
                after = found.start() if found else max(len(data) - _HEADER, at + 1)
                self.lost, at = self.lost + after - at, after
                continue
            at = self._take(data, at)
            inside = _START.search(data, at + 1, at + SIZE + _HEADER - 1)
            if len(data) - at < SIZE + _HEADER * (not is_last):
                break
            if inside is None:
                self._keep(data, at, 1)
            self.lost += inside.start() - at if inside else 0
            at = inside.start() if inside else at + SIZE
        self._rest = data[at:]

    def _take(self, data: bytes, at: int) -> int:
        """Keeps all but the last of a run of records, and returns where that one starts."""
        words = np.ndarray(((len(data) - at - _HEADER) // SIZE + 1, 4), "<u4", data, at, (SIZE, 4))
        is_record = (
            (words[:, 0] & 0xFFFF == MAGIC)
            & (words[:, 1] < 1 << 16)
            & (words[:, 3] - 1 < SIZE - 24)
        )
        count = (len(words) if is_record.all() else int(is_record.argmin())) - 1
        self._keep(data, at, count)
        return at + count * SIZE

    def _keep(self, data: bytes, at: int, count: int) -> None:
        count = min(count, len(self.rows) - self.count)  # a slice may have grown since
        used = np.ndarray(count, self.rows.dtype, data, at, (SIZE,))
        self.rows[self.count : self.count + count] = used
        self.count += count

    def end_stream(self) -> None:
        self.feed(b"", is_last=True)
        self.lost, self._rest = self.lost + len(self._rest), b""


def read_names(folder: Path) -> dict[int, str]:
    names = {}
    for slices in slices_in(folder, "hash_dic").values():
        text = b"".join(block for path in slices.values() for block in _blocks(path))
        for line in text.decode(errors="replace").splitlines():
            number, _, name = line.partition(":")
            if number.strip().isdecimal() and len(number) < 24:
                names[int(number.strip())] = name
    return names


def to_epoch(counts: Times, host: Path) -> Times:
    """Without the files that describe the clock, a count is taken for nanoseconds."""
    information, start = (_json_in(host / name) for name in ("info.json", "start_info"))
    log_file = host / "host_start.log"
    log = read_text(log_file, _MAX_CLOCK_FILE, "replace") if log_file.is_file() else ""
    section = re.split(r"(?m)^\[.*\]", log)[:2][-1]
    clock = {
        key: int(value)
        for key, value in re.findall(r"(?m)^(\w+)\s*[:=]\s*(-?\d{1,18})\s*$", section)
    }
    try:
        processors = information.get("CPU") or [{}]
        frequency = float(processors[0].get("Frequency") or 1000)
        if (
            frequency > 0
            and frequency != 1000
            and {"clock_monotonic_raw", "cntvct"} <= clock.keys()
        ):
            ticks = counts - clock["cntvct"] + clock.get("cntvct_diff", 0)
            with np.errstate(all="raise"):
                elapsed = np.rint(ticks * (1000 / frequency)).astype(np.int64)
            counts = clock["clock_monotonic_raw"] + elapsed
        if "collectionTimeBegin" in start:
            counts = counts + (
                int(start["collectionTimeBegin"]) * 1000 - int(start["clockMonotonicRaw"])
            )
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise TrainprobeError(
            f"the clock files in {host} are damaged ({error!s:.200}). Copy the folder again."
        ) from None
    return counts


def _json_in(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_bounded(path, _MAX_CLOCK_FILE)) if path.is_file() else {}
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise TrainprobeError(f"{path} is not the JSON that msprof writes. Copy the folder again.")
    return found


def read_memory_records(capture: Capture, folders: list[Path]) -> None:
    records, lost = decode_records(folders[0])
    if lost:
        capture.warnings.append(
            f"{lost:,} bytes of the operators' memory records are not part of a whole record"
        )
    capture.memory_records, capture.operator_names = records, read_names(folders[0])
    times = to_epoch(records["count"].astype(np.int64), folders[0].parent)
    if not len(capture.blocks):
        hashes, inverse = np.unique(records["operator"], return_inverse=True)
        names = np.array(
            [capture.texts(capture.operator_names.get(h, "")) for h in hashes.tolist()], int
        )
        # By address alone, or a block that another operator frees would look leaked.
        capture.blocks = blocks_of(
            names[inverse], records["size"], times, records["address"], records["device"]
        )
    if len(records) and "GE" not in capture.usage:
        usage = capture.usage["GE"] = np.zeros(len(records), USAGE)
        usage["time"] = times
        usage["allocated"], usage["reserved"] = records["allocated"], records["reserved"]
