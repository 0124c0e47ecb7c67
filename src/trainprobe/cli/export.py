"""Write a run as a table (Parquet, CSV or xlsx) or as an msprobe dump."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.cli.options import add_input, add_own, add_shared, one
from trainprobe.cli.output import print_answer, print_aside
from trainprobe.cli.values import Words

if TYPE_CHECKING:
    from trainprobe.schema.run import Run

EXAMPLES = """\
  trainprobe export runs/suspect -o suspect.parquet
  trainprobe export runs/suspect --format msprobe -o suspect_dump"""


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "run", "a recorded run, or a dump")
    detail = "it; a table's ending names its format (default: RUN.parquet, or RUN_msprobe)"
    add_shared(parser, "--out", detail=detail)
    text = "table (the default), or msprobe for a folder that msprobe's own tools read"
    add_own(parser, {"--format": one("FORMAT", Words(lambda: ("table", "msprobe")), text)})
    add_shared(parser, "--overwrite", "--json")


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.graph.completeness import gaps_of
    from trainprobe.formats.runs import open_run

    run = open_run(options.run)
    answer, text = (_as_dump if options.format == "msprobe" else _as_table)(run, options)
    problems = gaps_of(run, "the run")
    for problem in problems:
        print_aside(problem)
    return print_answer(options, {**answer, "problems": problems}, text)


def _as_table(run: "Run", options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from trainprobe.analysis.compare.rows import RUN_COLUMNS, run_rows
    from trainprobe.report.tables import table_writer

    path, count = options.out or Path(f"{run.path.resolve().name}.parquet"), 0
    options.outputs.claim("--out", path, only_reports=True)
    with table_writer(path, RUN_COLUMNS) as add_row:
        for row in run_rows(run):
            add_row(row)
            count += 1
    return {"file": str(path), "rows": count}, f"Wrote {count:,} rows to {path}."


def _as_dump(run: "Run", options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from trainprobe.analysis.graph.completeness import counted
    from trainprobe.compat.exporting import dumped_steps_in, export_dump

    folder = options.out or Path(f"{run.path.resolve().name}_msprobe")
    earlier = dumped_steps_in(folder) if options.overwrite else []
    for step in earlier:
        options.outputs.claim_folder("--out", step)
    done = export_dump(run, options.run, folder, options.overwrite)
    lines = [f"Wrote {counted(done.steps, 'dump')} at level {done.level} to {folder}."]
    lines += [f"Note: {note}." for note in done.notes]
    answer = {"folder": str(folder), "level": done.level, "dumps": done.steps, "notes": done.notes}
    return answer, "\n".join(lines)
