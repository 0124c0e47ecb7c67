"""Mapping files: which module of the suspect is which module of the reference."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from trainprobe.formats.documents import Text, read_document
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path

MAX_BYTES = 4_000_000
FORM = "Write one `suspect.module: reference.module` on each line."


class ModuleMapping:
    """`*` stands for one part of a path, and is carried over to the other side."""

    def __init__(self, entries: Mapping[str, str], origin: str) -> None:
        self.origin, self.entries = origin, dict(entries)
        self._patterns = []
        for left, right in self.entries.items():
            if not (isinstance(left, str) and isinstance(right, str)):
                raise TrainprobeError(
                    f"{origin}: {left!r} is not mapped to a name. Give two texts."
                )
            if left.count("*") != right.count("*") or left.count("*") > 4:
                raise TrainprobeError(
                    f"{origin}: {left!r} and {right!r} differ in their stars. "
                    "Give both the same number of *, four at most."
                )
            if "*" in left:
                pattern = re.compile("([^.]+)".join(map(re.escape, left.split("*"))))
                self._patterns.append((left, pattern, right.split("*")))

    def lookup(self, path: str) -> tuple[str, str] | None:
        """The entry that applies to a suspect's module, and the reference's module."""
        if path in self.entries:
            return path, self.entries[path]
        for entry, pattern, pieces in self._patterns:
            if match := pattern.fullmatch(path):
                parts = zip(pieces, [*match.groups(), ""], strict=True)
                return entry, "".join(piece + part for piece, part in parts)
        return None

    def check(self, reference: set[str], suspect: set[str]) -> None:
        """An entry that pairs nothing is a mistake, and ignoring it would hide that."""
        found = [hit for path in suspect if (hit := self.lookup(path))]
        used = {entry for entry, target in found if target in reference}
        for left, right in self.entries.items():
            if left not in used:
                known = any(entry == left for entry, _ in found)
                lacking = (
                    f"the reference has no module {right!r}"
                    if known
                    else f"the suspect has no module {left!r}"
                )
                raise TrainprobeError(
                    f"{self.origin}: {lacking}. The suspect's names go on the left; "
                    "`trainprobe show RUN` lists them."
                )


def read_mapping(path: Path) -> ModuleMapping:
    entries = read_document(path, MAX_BYTES, FORM)
    if not entries:
        raise TrainprobeError(f"{path} maps no module. {FORM}")
    for name, target in entries.items() if isinstance(entries, dict) else [(entries, None)]:
        if not isinstance(target, Text) or target.is_missing:
            line = getattr(name, "line", 1)
            raise TrainprobeError(f"{path}, line {line}: this is not a pair of names. {FORM}")
    return ModuleMapping(entries, str(path))


def given_mapping(given: str | os.PathLike[str] | Mapping[str, str] | None) -> ModuleMapping | None:
    if isinstance(given, Mapping):
        return ModuleMapping(given, "mapping")
    return None if given is None else read_mapping(user_path(given))
