"""`config_check -d` and `config_check -c`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprobe.analysis.setups.comparison import compare_setups
from trainprobe.capture.setups.files import static_setup
from trainprobe.compat.results.reports import Claim, Report
from trainprobe.compat.setups.packing import write_pack
from trainprobe.compat.setups.workbook import write_workbook
from trainprobe.report.setups import SetupReport
from trainprobe.report.verdict import printable
from trainprobe.setups import holds_setups, open_setups


@dataclass
class PackReport:
    report: SetupReport
    file: Path

    def __str__(self) -> str:
        return f"{self.report}\nWrote {printable(str(self.file))}"

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict() | {"files": [str(self.file)]}


def dump_pack(files: Sequence[Path], output: Path | None, claim: Claim) -> Report:
    claim(path := output or Path("config_check_pack.zip"))
    write_pack(path, 0, static_setup(files), replaces_any=True)
    return Report(files=[path])


def compare(bench: Path, other: Path, output: Path | None, claim: Claim) -> object:
    """The result has `__str__` and `to_dict`."""
    if not any(holds_setups(path) or path.suffix.lower() == ".zip" for path in (bench, other)):
        from trainprobe.compat.checkpoints import compare_checkpoints

        path = output or Path()
        claim(path := path / "ckpt_similarity.json" if path.is_dir() else path)
        return compare_checkpoints(bench, other, path)
    claim(path := (output or Path("config_check_result")) / "result.xlsx")
    setups = open_setups(bench), open_setups(other)
    outcome = compare_setups(*setups)
    write_workbook(path, *setups, outcome)
    return PackReport(SetupReport(outcome), path)
