"""Writes and reads the file in which a rank keeps its configuration."""

from pathlib import Path

import msgspec

from trainprobe.schema.config import VERSION, Configuration
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store import layout
from trainprobe.store.appending import require_in_place
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import read_bounded
from trainprobe.store.redaction import redact_config

MAX_BYTES = 64_000_000  # a weight takes 500 bytes


def encode_config(config: Configuration) -> bytes:
    return msgspec.json.format(msgspec.json.encode(redact_config(config)), indent=1)


def write_config(folder: Path, rank: int, config: Configuration) -> None:
    with atomic_output(layout.config_file(folder, rank)) as scratch:
        scratch.write_bytes(encode_config(config))
        require_in_place(folder)


def write_snapshot(folder: Path, rank: int, config: Configuration) -> None:
    if layout.is_recorded(folder) or layout.is_monitored(folder):
        raise TrainprobeError(
            f"{folder} holds a run, with its own configuration. Choose another folder."
        )
    write_config(folder, rank, config)


def decode_config(raw: bytes, where: object) -> Configuration:
    try:
        config = msgspec.json.decode(raw, type=Configuration)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TrainprobeError(
            f"{where} is damaged, or is not a configuration ({error}). Copy it again."
        ) from None
    if config.version != VERSION:
        raise TrainprobeError(
            f"{where} has format version {config.version}, and this release reads {VERSION}. "
            "Upgrade trainprobe."
        )
    return redact_config(config)


def read_config(path: Path) -> Configuration:
    return decode_config(read_bounded(path, MAX_BYTES), path)
