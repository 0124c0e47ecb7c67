"""Check a run's ranks against each other: their collectives, and their replicas."""

import argparse

from trainprobe.cli.options import (
    TABLES,
    add_executor,
    add_input,
    add_own,
    add_reports,
    add_shared,
    executor_of,
    given,
    one,
    refuse,
)
from trainprobe.cli.output import Progress, open_tables, print_verdict
from trainprobe.cli.pages import hand_over, wants_page
from trainprobe.cli.values import Words
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe ranks runs/suspect
  trainprobe ranks runs/suspect --metric norm --xlsx norms.xlsx
  trainprobe ranks runs/suspect --against runs/reference --metric error --csv errors.csv"""

_EXCEL_COLUMNS = 16_384


def _metrics() -> tuple[str, ...]:
    from trainprobe.analysis.compare.rank_table import METRICS

    return METRICS


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "run", "a recorded run, or a dump")
    add_executor(parser)
    reports = add_reports(parser, "call, and a column for each rank")
    text = "what the table holds: norm (the default), mean, max, nan, error, cosine, ..."
    add_own(reports, {"--metric": one("METRIC", Words(_metrics), text)})
    add_shared(reports, "--against", detail="(for the table's errors)")


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.compare.rank_table import rank_table, table_columns
    from trainprobe.analysis.ranks.consistency import check_ranks
    from trainprobe.formats.runs import open_run
    from trainprobe.report.verdict import Verdict

    if not given(options, TABLES):
        refuse(options, ("--metric", "--against"), "is for a table. Add --csv or --xlsx FILE")
    run, workers = open_run(options.run), executor_of(options)
    reference = options.against and open_run(options.against)
    metric = options.metric or ("error" if options.against else "norm")
    columns = table_columns(run)
    if options.xlsx and len(columns) > _EXCEL_COLUMNS:
        raise TrainprobeError(
            "a sheet has too few columns for these ranks. Use --csv or --parquet."
        )
    with open_tables(options, columns) as tables:
        for row in rank_table(run, reference, metric, workers) if tables else ():
            for add_row in tables:
                add_row(row)
    verdict = Verdict(check_ranks(run, workers, Progress("ranks read")), run.path)
    if wants_page(options):
        from trainprobe.viewer.one_run import one_run

        hand_over(options, one_run(run, verdict))
    return print_verdict(options, verdict)
