"""Find where two recorded runs really part."""

import argparse

from trainprobe.cli.output import (
    Progress,
    add_json_option,
    add_table_options,
    add_worker_options,
    open_tables,
    print_verdict,
)

EXAMPLES = """\
  trainprobe compare runs/reference runs/suspect
  trainprobe compare runs/fp32 runs/bf16 --noise runs/bf16-healthy --xlsx all.xlsx"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", help="the run that is trusted")
    add("suspect", help="the run in question")
    add("--noise", metavar="RUN", action="append", help="a healthy run to calibrate bounds from")
    add("--mapping", metavar="FILE", help="YAML or JSON: suspect's modules to the reference's")
    add("--layout", help="the suspect's parallel layout, if it was recorded without")
    add("--reference-layout", metavar="LAYOUT", help="the same for the reference")
    add_worker_options(parser)
    add_table_options(parser, "every compared value")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.comparison import compare_runs
    from trainprobe.analysis.rows import COMPARISON_COLUMNS
    from trainprobe.formats.runs import open_run
    from trainprobe.questions import comparison_options, workforce
    from trainprobe.report.verdict import Verdict

    runs = open_run(options.reference), open_run(options.suspect)
    layouts = options.reference_layout, options.layout
    settings = comparison_options(options.noise or (), options.mapping, layouts)
    settings.workforce = workforce(options.workers, options.scheduler)
    settings.progress = Progress("compared")
    with open_tables(options, COMPARISON_COLUMNS) as settings.tables:
        outcome = compare_runs(*runs, settings)
    return print_verdict(Verdict(outcome), options.json)
