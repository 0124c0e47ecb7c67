"""Find where the first harmful NaN or Inf was born."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, print_verdict

EXAMPLES = "  trainprobe nan runs/suspect"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="the recorded run")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.nonfinite import find_in_run
    from trainprobe.report.verdict import Verdict
    from trainprobe.store.reader import open_run

    outcome = find_in_run(open_run(options.run), Progress("steps searched"))
    return print_verdict(Verdict(outcome), options.json)
