"""The replies of one check, kept as they arrive so that it can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from trainprobe.replay.jobs import Job, Reply
from trainprobe.schema.errors import TrainprobeError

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
        first, *lines = path.read_bytes().splitlines() or [b""]
        heading = msgspec.json.decode(first, type=Heading)
    except (OSError, msgspec.DecodeError) as error:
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
        except msgspec.DecodeError:  # torn by a kill: that call is replayed again
            continue
        replies[reply.job] = reply
    return heading, replies


@contextmanager
def open_ledger(folder: Path, heading: Heading, kept: list[Reply]) -> Iterator[BinaryIO]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / FILE).open("wb", buffering=0) as file:
            file.write(b"".join(msgspec.json.encode(line) + b"\n" for line in (heading, *kept)))
            yield file
    except OSError as error:
        raise TrainprobeError(
            f"cannot write to {folder}: {error.strerror}. Choose another folder with -o."
        ) from None


def append(file: BinaryIO, reply: Reply) -> None:
    file.write(msgspec.json.encode(reply) + b"\n")
