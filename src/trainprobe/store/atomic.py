"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainprobe.schema.errors import TrainprobeError


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and rename it when the block succeeds."""
    scratch = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise TrainprobeError(
            f"cannot write {path}: {error.strerror or error}. "
            "Choose a writable place with enough room."
        ) from error
