"""Opens, makes and removes files and folders: never writable by all, nor through a planted link.

A path that the user gave may lead through symbolic links. Where a name that we chose is a link,
the link itself is replaced or removed.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainprobe.schema.errors import TrainprobeError

# The umask narrows these. The group may write, since jobs often share a project's folder.
FILE_MODE, FOLDER_MODE = 0o664, 0o775


def make_folder(given: Path, *own: str) -> Path:
    """Make `given` with its parents, and below it the folders named `own`. Returns the last."""
    if not given.is_dir():
        if given.parent != given and not os.path.lexists(given.parent):
            make_folder(given.parent)
        given.mkdir(FOLDER_MODE, exist_ok=True)
    for name in own:
        given /= name
        _drop_link(given)
        given.mkdir(FOLDER_MODE, exist_ok=True)
    return given


def output_folder(given: Path, *own: str) -> Path:
    """`make_folder`, with an error for users."""
    try:
        return make_folder(given, *own)
    except OSError as error:
        raise TrainprobeError(
            f"cannot write into {given.joinpath(*own)}: {error.strerror}. "
            "Choose a folder that you can write to."
        ) from None


def own_file(path: str | os.PathLike[str], flags: int) -> int:
    """The `opener` of `open`, for a file that is read while it grows."""
    _drop_link(path)
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), FILE_MODE)


def open_plain(path: Path) -> BinaryIO:
    """For reading. Opening a pipe would wait for ever, or take the training's input."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a plain file")
    return path.open("rb")


def unreadable(path: Path, error: OSError) -> TrainprobeError:
    return TrainprobeError(
        f"cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open_plain(path) as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from None


def read_bounded(path: Path, limit: int) -> bytes:
    try:
        with open_plain(path) as file:
            if (size := os.fstat(file.fileno()).st_size) <= limit:
                return file.read(size)
    except OSError as error:
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise TrainprobeError(f"cannot read {path}: {cause}. Check the path.") from None
    raise TrainprobeError(f"{path} is larger than {limit:,} bytes. Is it the right file?")


def remove(path: Path) -> None:
    """Remove a file, a link, or a folder with all that it holds, if there is one."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()


def protect(folder: Path) -> None:
    """Take from others the right to write the files that a library has made in `folder`."""
    for path in folder.iterdir():
        with suppress(OSError):  # another user's, or gone
            mode = path.lstat().st_mode
            if stat.S_ISREG(mode) and mode & stat.S_IWOTH:
                path.chmod(stat.S_IMODE(mode) & ~stat.S_IWOTH)


def _drop_link(path: str | os.PathLike[str]) -> None:
    if os.path.islink(path):
        with suppress(FileNotFoundError, IsADirectoryError):  # another rank was quicker
            os.unlink(path)
