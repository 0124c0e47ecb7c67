"""Lets the first rank that has a warning give it for the whole job, without communicating."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from trainprobe.store.files import make_folder, own_file
from trainprobe.store.layout import unrecorded_mark, warning_folder
from trainprobe.store.redaction import redact_message

_MARK = re.compile(r"[0-9a-f]{16}\.txt")


def is_first_to_warn(folder: Path, text: str) -> bool:
    raw = text.encode("utf-8", "backslashreplace")
    try:
        if folder.is_dir():
            make_folder(folder, warning_folder(folder).name)
        name = f"{hashlib.sha256(raw).hexdigest()[:16]}.txt"
        with open(warning_folder(folder) / name, "xb", opener=own_file) as file:
            file.write(redact_message(raw.decode()).encode() + b"\n")
    except OSError as error:
        return not (isinstance(error, FileExistsError) and warning_folder(folder).is_dir())
    return True


def mark_unrecorded(folder: Path) -> None:
    with suppress(OSError):
        make_folder(folder, warning_folder(folder).name)
        open(unrecorded_mark(folder), "xb", opener=own_file).close()


def forget_warnings(folder: Path) -> None:
    """Those of the run that was in the folder before."""
    with suppress(OSError):
        if warning_folder(folder).is_symlink():
            warning_folder(folder).unlink()
        for path in warning_folder(folder).iterdir():
            if _MARK.fullmatch(path.name) or path == unrecorded_mark(folder):
                path.unlink()
