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
from trainprobe.cli.pages import add_html_option, hand_over, wants_page
from trainprobe.cli.row_reports import fill_tables, print_report, show_report
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe compare runs/reference runs/suspect
  trainprobe compare runs/fp32 runs/bf16 --noise runs/bf16-healthy --xlsx all.xlsx
  trainprobe compare runs/reference runs/suspect --html verdict.html
  trainprobe compare runs/rl runs/rl --pair log_probs=rollout_log_probs --mask response_mask"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", help="the run that is trusted")
    add("suspect", help="the run in question")
    declare_pairing(parser)
    add_worker_options(parser)
    add_table_options(parser, "every compared value")
    add_html_option(parser)
    add_json_option(parser)
    add = parser.add_argument_group("saved values (run.save, or SingleSave's folders)").add_argument
    add("--values", action="store_true", help="compare only these: tokens and log-probabilities")
    add("--pair", metavar="KEY=KEY", action="append", help="only the suspect's KEY=the reference's")
    add("--mask", metavar="KEY", help="the saved value that is 0 where tokens are padding")
    add("--max-gap", metavar="NATS", type=float, help="the mean log-probability gap to accept")


def declare_pairing(parser: argparse.ArgumentParser) -> None:
    """What `view` shares."""
    add = parser.add_argument
    add("--noise", metavar="RUN", action="append", help="a healthy run to calibrate bounds from")
    add("--mapping", metavar="FILE", help="YAML or JSON: suspect's modules to the reference's")
    add("--layout", help="the suspect's parallel layout, if it was recorded without")
    add("--reference-layout", metavar="LAYOUT", help="the same for the reference")


def execute(options: argparse.Namespace) -> int:
    from trainprobe.formats.saved_values import is_single_save

    is_asked = options.values or options.pair or options.mask or options.max_gap is not None
    if is_asked or is_single_save(options.reference) or is_single_save(options.suspect):
        return _compare_values(options)
    return _compare_runs(options)


def _compare_values(options: argparse.Namespace) -> int:
    from trainprobe.analysis.value_comparison import ValueOptions, compare_values, open_values
    from trainprobe.report.saved_values import VALUE_COLUMNS, ValuesReport

    for name in "noise", "mapping", "layout", "reference_layout", "scheduler":
        if getattr(options, name):
            flag = name.replace("_", "-")
            raise TrainprobeError(f"--{flag} does not apply to saved values. Leave it out.")
    if options.max_gap is not None and not options.max_gap >= 0:
        raise TrainprobeError(f"--max-gap is {options.max_gap}. Give 0 or more, such as 0.02.")
    # A key alone is paired with itself.
    pairs = {text.partition("=")[0]: text.split("=", 1)[-1] for text in options.pair or ()}
    if len(pairs) < len(options.pair or ()):
        raise TrainprobeError("--pair has one of the suspect's keys twice. Compare one at a time.")
    settings = ValueOptions(pairs, options.mask, options.max_gap, progress=Progress("compared"))
    sides = open_values(options.reference), open_values(options.suspect)
    with open_tables(options, VALUE_COLUMNS) as tables:
        report = ValuesReport(compare_values(*sides, settings))
        fill_tables(report, tables)
    show_report(options, (options.reference, options.suspect), report, VALUE_COLUMNS)
    return print_report(report, options.json)


def _compare_runs(options: argparse.Namespace) -> int:
    from trainprobe.analysis.rows import COMPARISON_COLUMNS
    from trainprobe.formats.runs import open_run
    from trainprobe.questions import comparison_options, comparison_verdict, workforce

    runs = open_run(options.reference), open_run(options.suspect)
    layouts = options.reference_layout, options.layout
    settings = comparison_options(runs, options.noise or (), options.mapping, layouts)
    settings.workforce = workforce(options.workers, options.scheduler)
    settings.progress = Progress("compared")
    with open_tables(options, COMPARISON_COLUMNS) as settings.tables:
        if wants_page(options):
            from trainprobe.viewer.comparison import compared

            verdict, subject = compared(*runs, settings)
            hand_over(options, subject)
        else:
            verdict = comparison_verdict(*runs, settings)
    return print_verdict(verdict, options.json)
