"""Check a run's ranks against each other: their collectives, and their replicas."""

import argparse

from trainprobe.cli.output import (
    Progress,
    add_json_option,
    add_table_options,
    add_worker_options,
    open_tables,
    print_verdict,
)
from trainprobe.cli.pages import add_html_option, hand_over, wants_page

EXAMPLES = """\
  trainprobe ranks runs/suspect
  trainprobe ranks runs/suspect --metric norm --xlsx norms.xlsx
  trainprobe ranks runs/suspect --reference runs/reference --metric error --csv errors.csv"""

_EXCEL_COLUMNS = 16_384


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="the recorded run")
    add("--metric", help="for the table: norm (the default), mean, max, nan, error, cosine, ...")
    add("--reference", metavar="RUN", help="for the table: the run to measure errors against")
    add_table_options(parser, "one metric by call and rank")
    add_worker_options(parser)
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.ranks.consistency import check_ranks
    from trainprobe.analysis.ranks.table import METRICS, rank_table, table_columns
    from trainprobe.capture.options import parse_choice
    from trainprobe.formats.runs import open_run
    from trainprobe.questions import workforce
    from trainprobe.report.verdict import Verdict
    from trainprobe.schema.errors import TrainprobeError

    run, workers = open_run(options.run), workforce(options.workers, options.scheduler)
    reference = open_run(options.reference) if options.reference else None
    metric = parse_choice("--metric", options.metric or ("error" if reference else "norm"), METRICS)
    columns = table_columns(run)
    if options.xlsx and len(columns) > _EXCEL_COLUMNS:
        raise TrainprobeError(
            "a sheet has too few columns for these ranks. Use --csv or --parquet."
        )
    with open_tables(options, columns) as tables:
        if not tables and (options.metric or reference):
            raise TrainprobeError(
                "--metric and --reference make a table: add --csv or --xlsx FILE."
            )
        for row in rank_table(run, reference, metric, workers) if tables else ():
            for add_row in tables:
                add_row(row)
    verdict = Verdict(check_ranks(run, workers, Progress("ranks read")))
    if wants_page(options):
        from trainprobe.viewer.one_run import one_run

        hand_over(options, one_run(run, verdict))
    return print_verdict(verdict, options.json)
