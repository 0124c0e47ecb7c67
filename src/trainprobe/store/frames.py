"""Checksummed frames in an append-only file."""

import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import BinaryIO, NamedTuple

import msgspec

MAGIC = b"\x89trainprobe\n"
VERSION = 2
PREAMBLE = struct.Struct("<12sI")
# Writers stay far below this; a reader need not believe a larger length.
MAX_PAYLOAD = 1 << 30

_FIELDS = struct.Struct("<BqII")  # type, step, payload length, payload CRC-32
_HEAD_SIZE = _FIELDS.size + 4  # and a CRC-32 of the fields


class FrameType(IntEnum):
    HEADER = 1
    TABLES = 2
    STEP = 3
    END = 4


class Frame(NamedTuple):
    type: int
    step: int
    offset: int
    length: int
    checksum: int


class DamageError(Exception):
    """The bytes are not what was written."""


DAMAGE = (DamageError, msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def pack(frame_type: FrameType, payload: bytes, step: int = 0) -> bytes:
    fields = _FIELDS.pack(frame_type, step, len(payload), zlib.crc32(payload))
    return b"".join((fields, zlib.crc32(fields).to_bytes(4, "little"), payload))


def scan(file: BinaryIO, offset: int, size: int) -> Iterator[Frame]:
    """List whole frames without reading their payloads. A torn last frame is left out."""
    while offset + _HEAD_SIZE <= size:
        file.seek(offset)
        head = file.read(_HEAD_SIZE)
        if len(head) < _HEAD_SIZE or zlib.crc32(head[:-4]).to_bytes(4, "little") != head[-4:]:
            raise DamageError(f"bad checksum at byte {offset:,}")
        frame_type, step, length, checksum = _FIELDS.unpack(head[:-4])
        if length > MAX_PAYLOAD:
            raise DamageError(f"a frame of {length:,} bytes at byte {offset:,}")
        offset += _HEAD_SIZE
        if offset + length > size:
            return
        yield Frame(frame_type, step, offset, length, checksum)
        offset += length


def read(file: BinaryIO, frame: Frame) -> bytes:
    file.seek(frame.offset)
    payload = file.read(frame.length)
    if zlib.crc32(payload) != frame.checksum:
        raise DamageError(f"bad checksum at byte {frame.offset:,}")
    return payload
