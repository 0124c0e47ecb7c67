"""Find where two recorded runs really part."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, print_verdict

EXAMPLES = "  trainprobe compare runs/reference runs/suspect"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", help="the run that is trusted")
    parser.add_argument("suspect", help="the run in question")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.comparison import Options, compare_runs
    from trainprobe.report.verdict import Verdict
    from trainprobe.store.reader import open_run

    runs = open_run(options.reference), open_run(options.suspect)
    outcome = compare_runs(*runs, Options(progress=Progress("steps compared")))
    return print_verdict(Verdict(outcome), options.json)
