"""Writes the files of one process in one step.

Entries go to dump.json as they complete, and its closing braces come last. So a killed step
leaves its whole entries in a file that is plainly cut short.
"""

import hashlib
import json
import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainprobe.formats.msprobe.entries import JsonEntries, stack_group
from trainprobe.formats.msprobe.redaction import may_hold_text, redact_entry
from trainprobe.store.atomic import atomic_output, write_text
from trainprobe.store.files import make_folder, own_file
from trainprobe.store.redaction import redact_line, redact_message
from trainprobe.store.space import Space

TENSOR_FOLDER = "dump_tensor_data"
_MAX_NAME_BYTES = 200
# msprobe leaves the same empty object when it is killed, so readers have to be told.
_IDLE_ENDING = '\n}, "idle": true}\n'
Stack = tuple[str, ...]


def frame_text(file: str, line: int, function: str, source: str) -> str:
    return f"File {file}, line {line}, in {function}, \n {redact_line(source)}"


def tensor_file_name(item: str, suffix: str = ".pt") -> str:
    """Keys and saved values have any name, which must not lead out of the folder."""
    safe = re.sub(r"[^\w.+=@-]", "_", item)
    if safe != item or len(safe.encode()) > _MAX_NAME_BYTES:
        digest = hashlib.sha256(item.encode(errors="backslashreplace")).hexdigest()[:12]
        safe = f"{safe.encode()[: _MAX_NAME_BYTES - 20].decode(errors='ignore')}.{digest}"
    return safe + suffix


class DumpWriter:
    def __init__(
        self,
        folder: Path,
        task: str,
        level: str,
        has_tensors: bool,
        extra_info: bool,
        framework: str = "pytorch",
        home: Path | None = None,
    ) -> None:
        """`home` is where the folder will be moved, if it will."""
        self.folder, self.tensor_folder = folder, folder / TENSOR_FOLDER
        self.space: Space | None = None  # of a dump that is written during a training
        self.lost = ""  # why entries are missing, however the step ends
        self.names: set[str] = set()
        self.parents: dict[str, str | None] = {}
        self._stacks: dict[Stack, list[str]] = {}
        self._has_extras = extra_info and level != "debug"
        self._path = folder / ("debug.json" if level == "debug" else "dump.json")
        self._end: int | None = None  # of the last entry, once the braces are closed
        self._separator = "\n"
        header = {"task": task, "level": level, "framework": framework}
        data_dir = str((home or folder) / TENSOR_FOLDER) if has_tensors else None
        make_folder(folder, *[TENSOR_FOLDER] * has_tensors)
        # Unbuffered: a forked worker must have nothing to flush into it.
        self._file = open(self._path, "wb", buffering=0, opener=own_file)  # noqa: SIM115
        self._write(json.dumps({**header, "dump_data_dir": data_dir})[:-1] + ', "data": {')
        self._write_extras()  # those of an earlier run would describe other entries

    def add(self, name: str, fields: Any) -> None:
        self.reopen()
        if may_hold_text(text := json.dumps(fields)):
            text = json.dumps(redact_entry(name, fields))
        text = f"{self._separator}{json.dumps(name)}: {text}"
        self.take(len(text))
        self._write(text)
        self._separator = ",\n"

    def take(self, size: int) -> None:
        """Raises NoRoomError instead of letting so many bytes be written."""
        if self.space is not None:
            self.space.take(size)

    def add_stack(self, name: str, stack: Stack) -> None:
        self._stacks.setdefault(stack, []).append(name)

    def reopen(self) -> None:
        """More entries follow, so the step is incomplete again."""
        if self._file.closed:
            self._file = open(self._path, "r+b", buffering=0, opener=own_file)  # noqa: SIM115
        if self._end is not None:
            self._file.truncate(self._file.seek(self._end))
            self._end = None

    def finish(self, problem: str = "") -> None:
        """`problem` says why entries are missing."""
        self.reopen()
        self._write_extras()
        self._end = self._file.tell()
        problem = problem or self.lost
        self._write(_ending(problem) if problem or self._separator != "\n" else _IDLE_ENDING)

    def close(self) -> None:
        self._file.close()

    def _write(self, text: str) -> None:
        rest = memoryview(text.encode())
        while rest:
            rest = rest[self._file.write(rest) :]

    def _write_extras(self) -> None:
        groups = {str(n): [names, stack] for n, (stack, names) in enumerate(self._stacks.items())}
        for name, document in ("stack.json", groups), ("construct.json", self.parents):
            if self._has_extras:
                self.take(len(text := json.dumps(document, indent=1)))
                write_text(self.folder / name, text)
            else:
                (self.folder / name).unlink(missing_ok=True)


def copy_dump(source: Path, target: Path, space: Space | None = None) -> None:
    """Copies the plain files of a dump into the folder `target`, with their text hidden."""
    for origin in source.iterdir():
        mode, copied = origin.lstat().st_mode, target / origin.name
        if stat.S_ISDIR(mode):
            copy_dump(origin, make_folder(target, origin.name), space)
        elif stat.S_ISREG(mode):
            # No tensor's file is ever rewritten, so a hard link will do, with the mode that it has.
            if source.name == TENSOR_FOLDER and not mode & stat.S_IWOTH:
                with suppress(OSError):
                    copied.unlink(missing_ok=True)
                    os.link(origin, copied)
                    continue
            if space is not None:
                space.take(origin.stat().st_size)
            with atomic_output(copied) as scratch:
                if origin.name in ("dump.json", "debug.json") and _has_text(origin):
                    _copy_entries(origin, scratch)
                elif origin.name == "stack.json":
                    _copy_stacks(origin, scratch)
                else:
                    shutil.copyfile(origin, scratch)


def _has_text(dump: Path) -> bool:
    entries = JsonEntries(dump, "data")
    return any(redact_entry(name, entry) != entry for name, entry in entries)


def _copy_entries(dump: Path, target: Path) -> None:
    entries = JsonEntries(dump, "data")
    next(iter(entries), None)  # the header comes before the first entry
    header = {key: value for key, value in entries.header.items() if key != "incomplete"}
    with target.open("w") as file:
        file.write(json.dumps(header | {"data": {}})[:-2])
        for number, (name, entry) in enumerate(entries):
            text = json.dumps(redact_entry(name, entry))
            file.write(f"{',' * bool(number)}\n{json.dumps(name)}: {text}")
        problem = entries.problem or entries.header.get("incomplete")
        file.write(_ending(str(problem or "")))


def _copy_stacks(stacks: Path, target: Path) -> None:
    copied: dict[str, Any] = {}
    for key, value in JsonEntries(stacks):
        names, frames = stack_group(key, value)
        if names:
            copied[key] = frames if names == [key] else [names, frames]
    target.write_text(json.dumps(copied, indent=1))


def _ending(problem: str) -> str:
    return f'\n}}, "incomplete": {json.dumps(redact_message(problem))}}}\n' if problem else "\n}}\n"
