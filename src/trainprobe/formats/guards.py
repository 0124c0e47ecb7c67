"""What all readers guard against: endless names, archives that swell, and loops of links."""

import zipfile
from pathlib import Path

MAX_NAME = 4096  # characters; patterns take up to the square of that
MAX_AXES = 32  # NumPy's own limit
MAX_EXPANSION = 200  # real traces are 10 to 30 times their gzip
_FREE_EXPANSION = 8 << 20


def expands_too_far(unpacked: int, packed: int) -> bool:
    return unpacked > _FREE_EXPANSION + MAX_EXPANSION * packed


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, size: int) -> bytes:
    """Its first `size` bytes. Only deflate can be made to stop there."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is not compressed with deflate")
    with archive.open(member) as file:
        return file.read(size)


class Visits:
    """Links may lead to one folder many times, or in a circle."""

    def __init__(self) -> None:
        self._seen: set[Path] = set()

    def is_first(self, folder: Path) -> bool:
        count = len(self._seen)
        self._seen.add(folder.resolve())
        return len(self._seen) > count
