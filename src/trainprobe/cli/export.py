"""Write a run as a table (Parquet, CSV or xlsx) or as an msprobe dump."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from trainprobe.cli.output import add_json_option, print_json, print_text

if TYPE_CHECKING:
    from trainprobe.schema.run import Run

EXAMPLES = """\
  trainprobe export runs/suspect -o suspect.parquet
  trainprobe export runs/suspect --format msprobe -o suspect_dump"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="the recorded run")
    add("-o", "--out", metavar="PATH",
        help="a table's ending chooses its format (RUN.parquet, or RUN_msprobe)")  # fmt: skip
    add("--format", type=str.lower, choices=("table", "msprobe"), default="table",
        help="msprobe writes a folder that msprobe's own tools read")  # fmt: skip
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.completeness import gaps_of
    from trainprobe.formats.runs import open_run

    run = open_run(options.run)
    answer, text = (_as_dump if options.format == "msprobe" else _as_table)(run, options)
    problems = gaps_of(run, "the run")
    for problem in problems:
        print(f"trainprobe: {problem}", file=sys.stderr)
    if options.json:
        print_json({**answer, "problems": problems})
    else:
        print_text(text)
    return 0


def _as_table(run: "Run", options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from pathlib import Path

    from trainprobe.analysis.rows import RUN_COLUMNS, run_rows
    from trainprobe.report.tables import table_writer

    path, count = Path(options.out or f"{run.path.resolve().name}.parquet"), 0
    with table_writer(path, RUN_COLUMNS) as add_row:
        for row in run_rows(run):
            add_row(row)
            count += 1
    return {"file": str(path), "rows": count}, f"Wrote {count:,} rows to {path}."


def _as_dump(run: "Run", options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from pathlib import Path

    from trainprobe.analysis.completeness import counted
    from trainprobe.compat.exporting import export_dump

    folder = Path(options.out or f"{run.path.resolve().name}_msprobe").expanduser()
    done = export_dump(run, Path(options.run).expanduser(), folder)
    lines = [f"Wrote {counted(done.steps, 'dump')} at level {done.level} to {folder}."]
    lines += [f"Note: {note}." for note in done.notes]
    answer = {"folder": str(folder), "level": done.level, "dumps": done.steps, "notes": done.notes}
    return answer, "\n".join(lines)
