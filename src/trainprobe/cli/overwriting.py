"""Decides which files a command may replace, before it does any work."""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trainprobe.cli import values
from trainprobe.schema.errors import TrainprobeError

# Readers open the files beside these too.
_LEADS_TO_OTHERS = re.compile(
    r"(dump|debug|.*\.index)\.json|\.metadata|latest_checkpointed_iteration\.txt"
    r"|.*\.(trainprobe|monitor)"
)
_Identity = tuple[int, int]  # the same through every link and spelling


class Outputs:
    """The files that one command writes. Each is claimed before the first is written.

    A file of trainprobe's is replaced, any other only with --overwrite, and an input never.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.overwrite: bool = getattr(options, "overwrite", False)
        self._files: set[_Identity] = set()
        self._folders: list[Path] = []
        self._held: dict[Path, set[_Identity]] = {}
        self._claimed: dict[str, str] = {}
        for action, given in _arguments(options):
            if action.type is not values.output:
                self.add_input(Path(given), action.type is values.path)
        for action, given in _arguments(options):
            if action.type is values.output and action.metavar == "FILE":
                self.claim(action.option_strings[-1], Path(given), only_reports=True)

    def add_input(self, path: Path, may_be_folder: bool = True) -> None:
        if os.path.isfile(path):
            self._files.add(_identity(path))
            self._folders += [path.parent] * bool(_LEADS_TO_OTHERS.fullmatch(path.name))
        elif may_be_folder and os.path.isdir(path):
            self._folders.append(path)

    def claim(
        self,
        flag: str,
        *paths: Path,
        only_reports: bool = False,
        is_ours: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        """`is_ours` knows files whose format has no room for a sign of who wrote them."""
        for path in paths:
            if (other := self._claimed.setdefault(os.path.realpath(path), flag)) != flag:
                raise _taken(flag, path, f"the file of {other}")
            if os.path.exists(path):
                self._check(flag, path, only_reports, is_ours)

    def claim_folder(self, flag: str, folder: Path) -> None:
        """One that is to be removed with all that it holds."""
        real = Path(os.path.realpath(folder))
        inputs = [Path(os.path.realpath(each)) for each in self._folders]
        is_nested = any(real.is_relative_to(x) or x.is_relative_to(real) for x in inputs)
        linked = (Path(os.path.realpath(f)) for each in self._folders for f in _files_in(each))
        if is_nested or any(file.is_relative_to(real) for file in linked):
            raise _taken(flag, folder, "a part of an input")
        if not self._files.isdisjoint(map(_identity, _files_in(folder))):
            raise _taken(flag, folder, "a part of an input")

    def _check(
        self, flag: str, path: Path, only_reports: bool, is_ours: Callable[[Path], bool]
    ) -> None:
        from trainprobe.report.own_files import DATA, REPORT, kind_of_own
        from trainprobe.store.atomic import require_replaceable

        require_replaceable(path)
        if _identity(path) in self._files:
            raise _taken(flag, path, "an input")
        kind = kind_of_own(path, for_report=only_reports)
        if kind == REPORT:  # no command reads one, so it may lie beside a run
            return
        if any(_identity(path) in self._held_by(folder) for folder in self._folders):
            raise _taken(flag, path, "a file of an input")
        if not (self.overwrite or (kind == DATA and not only_reports) or is_ours(path)):
            whose = "it is no report of trainprobe's" if kind else "trainprobe did not write it"
            raise TrainprobeError(
                f"{flag}: {path} exists, and {whose}. Choose another name, or add --overwrite."
            )

    def _held_by(self, folder: Path) -> set[_Identity]:
        if folder not in self._held:
            self._held[folder] = set(map(_identity, _files_in(folder)))
        return self._held[folder]


def _arguments(options: argparse.Namespace) -> Iterator[tuple[argparse.Action, str | Path]]:
    """Some options take either a file or something else, so every text counts."""
    for action in options.parser._actions:
        value = getattr(options, action.dest, None)
        for given in value if isinstance(value, list) else [value]:
            if isinstance(given, str | Path):
                yield action, given


def _identity(path: Path) -> _Identity:
    found = path.stat()
    return found.st_dev, found.st_ino


def _files_in(folder: Path) -> Iterator[Path]:
    """Also through links, which readers follow."""
    seen: set[_Identity] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (identity := _identity(Path(parent))) in seen:
            folders.clear()
            continue
        seen.add(identity)
        yield from filter(os.path.isfile, (Path(parent, name) for name in names))


def _taken(flag: str, path: Path, by: str) -> TrainprobeError:
    return TrainprobeError(f"{flag}: {path} is also {by}. Choose another name.")
