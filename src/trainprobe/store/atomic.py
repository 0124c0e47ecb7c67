"""Files that appear whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import FILE_MODE, make_folder

# White space that tells our JSON from another tool's of the same form.
JSON_END = " \t "


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a new, empty file beside `path`, and rename it when the block succeeds.

    If `path` is a symbolic link, the link is replaced.
    """
    try:
        mode = _mode_to_keep(path)
        # Not from `random`, whose state belongs to the training.
        scratch = make_folder(path.parent) / f".{path.name[:50]}.{os.urandom(6).hex()}.partial"
        try:
            scratch.touch(FILE_MODE if mode is None else mode | 0o600, exist_ok=False)
            mode = stat.S_IMODE(scratch.stat().st_mode) if mode is None else mode
            yield scratch
            with suppress(OSError):  # some file systems have no modes
                scratch.chmod(mode)  # a library may have put a file of its own there
            scratch.replace(path)
        except BaseException:
            with suppress(OSError):
                scratch.unlink()
            raise
    except OSError as error:
        raise TrainprobeError(
            f"cannot write {path}: {error.strerror or error}. "
            "Choose a writable place with enough room."
        ) from error


def write_text(path: Path, text: str) -> Path:
    with atomic_output(path) as scratch:
        scratch.write_text(text, "utf-8", "backslashreplace")
    return path


def require_replaceable(path: Path) -> None:
    # Renaming would put a file in the place of /dev/null, or of the link /dev/stdout.
    if (path.exists() and not path.is_file()) or path.absolute().parent == Path("/dev"):
        kind = "a folder" if path.is_dir() else "not a plain file"
        raise TrainprobeError(f"cannot write {path}: it is {kind}. Give a file's name.")


def _mode_to_keep(path: Path) -> int | None:
    """A private file stays private when it is replaced."""
    if not os.path.lexists(path):
        return None
    require_replaceable(path)
    return None if path.is_symlink() else path.stat().st_mode & 0o775
