"""Write a run as a table: Parquet, CSV or xlsx."""

import argparse
import sys

from trainprobe.cli.output import add_json_option, print_json, print_text

EXAMPLES = "  trainprobe export runs/suspect -o suspect.parquet"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="the recorded run")
    parser.add_argument(
        "-o", "--out", metavar="FILE", help="its ending chooses the format (default: RUN.parquet)"
    )
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.analysis.completeness import gaps_of
    from trainprobe.analysis.rows import RUN_COLUMNS, run_rows
    from trainprobe.report.tables import table_writer
    from trainprobe.store.reader import open_run

    run, count = open_run(options.run), 0
    path = Path(options.out or f"{run.path.resolve().name}.parquet")
    with table_writer(path, RUN_COLUMNS) as add_row:
        for row in run_rows(run):
            add_row(row)
            count += 1
    problems = gaps_of(run, "the run")
    for problem in problems:
        print(f"trainprobe: {problem}", file=sys.stderr)
    if options.json:
        print_json({"file": str(path), "rows": count, "problems": problems})
    else:
        print_text(f"Wrote {count:,} rows to {path}.")
    return 0
