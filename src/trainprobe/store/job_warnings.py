"""Lets the first rank that has a warning give it for the whole job, without communicating."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from trainprobe.store.layout import warning_folder

_MARK = re.compile(r"[0-9a-f]{16}\.txt")


def is_first_to_warn(folder: Path, text: str) -> bool:
    raw = text.encode("utf-8", "backslashreplace")
    try:
        warning_folder(folder).mkdir(exist_ok=True)
        name = f"{hashlib.sha256(raw).hexdigest()[:16]}.txt"
        with (warning_folder(folder) / name).open("xb") as file:
            file.write(raw + b"\n")
    except OSError as error:
        return not (isinstance(error, FileExistsError) and warning_folder(folder).is_dir())
    return True


def forget_warnings(folder: Path) -> None:
    """Those of the run that was in the folder before."""
    with suppress(OSError):
        for path in warning_folder(folder).iterdir():
            if _MARK.fullmatch(path.name):
                path.unlink()
