"""What each command has to say, and the time stamps and verdict's file that they share."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from trainprobe.report.verdict import Verdict, printable
from trainprobe.store.atomic import write_text


class Claim(Protocol):
    """Raises unless these files may be replaced. For files without a time in their names."""

    def __call__(self, *paths: Path, is_ours: Callable[[Path], bool] = ...) -> None: ...


@dataclass
class Report:
    verdicts: list[Verdict] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # results that are no verdict

    def __str__(self) -> str:
        files = [f"Wrote {path}" for path in self.files]
        if len(files) > 8:
            files[4:-2] = [f"Wrote {len(files) - 6:,} more files"]
        rest = [*self.lines, *(f"Note: {note}." for note in self.notes), *files]
        return "\n".join([*map(str, self.verdicts), *map(printable, rest)])

    def to_dict(self) -> dict[str, Any]:
        """The worst verdict, with the files."""
        order = ("diverged", "nonfinite", "inaccurate", "inconclusive")
        worst = (each for status in order for each in self.verdicts if each.status == status)
        verdict = next(worst, next(iter(self.verdicts), None))
        found = {"status": "done", "culprit": None} if verdict is None else verdict.to_dict()
        notes = [*(found.get("notes") or ()), *self.lines, *self.notes]
        return found | {"notes": notes, "files": [str(path) for path in self.files]}


def free_stamp(folder: Path) -> str:
    """The time in msprobe's form. It moves on rather than replace the files of this second."""
    now = time.time()
    while any(folder.glob(f"*_{time.strftime('%Y%m%d%H%M%S', time.localtime(now))}.*")):
        now += 1
    return time.strftime("%Y%m%d%H%M%S", time.localtime(now))


def write_verdict(folder: Path, stamp: str, verdict: Verdict) -> Path:
    """The exit code is 0 whatever was found, so this is what a script should read."""
    text = json.dumps(verdict.to_dict(), indent=1)
    return write_text(folder / f"trainprobe_verdict_{stamp}.json", text)
