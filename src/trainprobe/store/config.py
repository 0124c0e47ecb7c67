"""Writes and reads the file in which a rank keeps its set-up."""

from pathlib import Path

import msgspec

from trainprobe.schema.config import VERSION, Setup
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store import layout
from trainprobe.store.appending import require_in_place
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import read_bounded
from trainprobe.store.redaction import redact_setup

MAX_BYTES = 64_000_000  # a weight takes 500 bytes


def encode_setup(setup: Setup) -> bytes:
    return msgspec.json.format(msgspec.json.encode(redact_setup(setup)), indent=1)


def write_setup(folder: Path, rank: int, setup: Setup) -> None:
    with atomic_output(layout.setup_file(folder, rank)) as scratch:
        scratch.write_bytes(encode_setup(setup))
        require_in_place(folder)


def write_snapshot(folder: Path, rank: int, setup: Setup) -> None:
    if layout.is_recorded(folder) or layout.is_monitored(folder):
        raise TrainprobeError(f"{folder} holds a run, with its own set-up. Choose another folder.")
    write_setup(folder, rank, setup)


def decode_setup(raw: bytes, where: object) -> Setup:
    try:
        setup = msgspec.json.decode(raw, type=Setup)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TrainprobeError(
            f"{where} is damaged, or is not a set-up ({error}). Copy it again."
        ) from None
    if setup.version != VERSION:
        raise TrainprobeError(
            f"{where} has format version {setup.version}, and this release reads {VERSION}. "
            "Upgrade trainprobe."
        )
    return redact_setup(setup)


def read_setup(path: Path) -> Setup:
    return decode_setup(read_bounded(path, MAX_BYTES), path)
