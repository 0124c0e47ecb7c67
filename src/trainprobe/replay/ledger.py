"""The replies of one check, kept as they arrive so that it can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from trainprobe.replay.jobs import Job, Reply
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import make_folder, open_plain, own_file
from trainprobe.store.frames import DAMAGE

FILE = "results.jsonl"
VERSION = 1


class Heading(msgspec.Struct, frozen=True):
    """The first line. Replies serve only a check of the same run in the same way."""

    version: int
    started: float  # when the run was recorded, which identifies it
    device: str = ""
    perturb: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()


def read_ledger(folder: Path) -> tuple[Heading, dict[Job, Reply]]:
    path = folder / FILE
    try:
        with open_plain(path) as file:
            first, *lines = file.read().splitlines() or [b""]
        heading = msgspec.json.decode(first, type=Heading)
    except (OSError, *DAMAGE) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise TrainprobeError(
            f"cannot read {path}: {cause}. Give the folder that `trainprobe check -o` wrote."
        ) from None
    if heading.version != VERSION:
        raise TrainprobeError(f"{path} has version {heading.version}. Upgrade trainprobe.")
    replies = {}
    for line in lines:
        try:
            reply = msgspec.json.decode(line, type=Reply)
        except DAMAGE:  # torn by a kill: that call is replayed again
            continue
        if reply.check.result in ("passed", "failed", "exempt", "unchecked"):
            replies[reply.job] = reply
    return heading, replies


@contextmanager
def open_ledger(folder: Path, heading: Heading, kept: list[Reply]) -> Iterator[BinaryIO]:
    try:
        with atomic_output(make_folder(folder) / FILE) as scratch:  # a kill here loses none
            scratch.write_bytes(msgspec.json.Encoder().encode_lines([heading, *kept]))
        with open(folder / FILE, "ab", buffering=0, opener=own_file) as file:
            yield file
    except OSError as error:
        raise TrainprobeError(
            f"cannot write to {folder}: {error.strerror}. Choose another folder with -o."
        ) from None


def append(file: BinaryIO, reply: Reply) -> None:
    file.write(msgspec.json.encode(reply) + b"\n")
