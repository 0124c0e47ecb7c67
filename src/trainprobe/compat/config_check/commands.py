"""`config_check -d` and `config_check -c`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprobe.analysis.config.comparison import compare_configs
from trainprobe.analysis.config.launch_scripts import with_script_settings
from trainprobe.api.config import holds_configs, open_configs
from trainprobe.capture.config.files import static_config
from trainprobe.compat.config_check.packing import write_pack
from trainprobe.compat.config_check.workbook import write_workbook
from trainprobe.compat.results.reports import Claim, Report
from trainprobe.report.config import ConfigReport
from trainprobe.report.verdict import printable


@dataclass
class PackReport:
    report: ConfigReport
    file: Path

    def __str__(self) -> str:
        return f"{self.report}\nWrote {printable(str(self.file))}"

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict() | {"files": [str(self.file)]}


def dump_pack(files: Sequence[Path], output: Path | None, claim: Claim) -> Report:
    claim(path := output or Path("config_check_pack.zip"))
    write_pack(path, 0, with_script_settings(static_config(files)), replaces_any=True)
    return Report(files=[path])


def compare(bench: Path, other: Path, output: Path | None, claim: Claim) -> object:
    """The result has `__str__` and `to_dict`."""
    if not any(holds_configs(path) or path.suffix.lower() == ".zip" for path in (bench, other)):
        from trainprobe.compat.checkpoints import compare_checkpoints

        path = output or Path()
        claim(path := path / "ckpt_similarity.json" if path.is_dir() else path)
        return compare_checkpoints(bench, other, path)
    claim(path := (output or Path("config_check_result")) / "result.xlsx")
    configs = open_configs(bench), open_configs(other)
    outcome = compare_configs(*configs)
    write_workbook(path, *configs, outcome)
    return PackReport(ConfigReport(outcome), path)
