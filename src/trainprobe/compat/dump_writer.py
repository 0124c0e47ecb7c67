"""Writes the files of one process in one step.

Entries go to dump.json as they complete, and its closing braces come last. So a killed step
leaves its whole entries in a file that is plainly cut short.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from trainprobe.store.atomic import atomic_output

TENSOR_FOLDER = "dump_tensor_data"
_MAX_NAME_BYTES = 200
Stack = tuple[str, ...]


def frame_text(file: str, line: int, function: str, source: str) -> str:
    return f"File {file}, line {line}, in {function}, \n {source}"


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
    ) -> None:
        self.folder, self.tensor_folder = folder, folder / TENSOR_FOLDER
        self.names: set[str] = set()
        self.parents: dict[str, str | None] = {}
        self._stacks: dict[Stack, list[str]] = {}
        self._has_extras = extra_info and level != "debug"
        self._path = folder / ("debug.json" if level == "debug" else "dump.json")
        self._end: int | None = None  # of the last entry, once the braces are closed
        self._separator = "\n"
        header = {"task": task, "level": level, "framework": framework}
        data_dir = str(self.tensor_folder) if has_tensors else None
        (self.tensor_folder if has_tensors else folder).mkdir(parents=True, exist_ok=True)
        # Unbuffered: a forked worker must have nothing to flush into it.
        self._file = self._path.open("wb", buffering=0)
        self._write(json.dumps({**header, "dump_data_dir": data_dir})[:-1] + ', "data": {')
        self._write_extras()  # those of an earlier run would describe other entries

    def add(self, name: str, fields: Any) -> None:
        self.reopen()
        self._write(f"{self._separator}{json.dumps(name)}: {json.dumps(fields)}")
        self._separator = ",\n"

    def add_stack(self, name: str, stack: Stack) -> None:
        self._stacks.setdefault(stack, []).append(name)

    def reopen(self) -> None:
        """More entries follow, so the step is incomplete again."""
        if self._end is not None:
            self._file.truncate(self._file.seek(self._end))
            self._end = None

    def finish(self, problem: str = "") -> None:
        """`problem` says why entries are missing."""
        self.reopen()
        self._write_extras()
        self._end = self._file.tell()
        self._write(f'\n}}, "incomplete": {json.dumps(problem)}}}\n' if problem else "\n}}\n")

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
                with atomic_output(self.folder / name) as scratch:
                    scratch.write_text(json.dumps(document, indent=1), "utf-8")
            else:
                (self.folder / name).unlink(missing_ok=True)


def copy_dump(source: Path, target: Path) -> None:
    """Copies a folder of dumps. Tensors are linked where that is possible: none is rewritten."""

    def copy(origin: str, copied: str) -> None:
        Path(copied).unlink(missing_ok=True)
        if Path(origin).parent.name == TENSOR_FOLDER:
            try:
                return os.link(origin, copied)
            except OSError:
                pass
        shutil.copyfile(origin, copied)

    def links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).is_symlink()]

    shutil.copytree(source, target, ignore=links, copy_function=copy, dirs_exist_ok=True)
