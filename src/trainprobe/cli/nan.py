"""Find where the first harmful NaN or Inf was born."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, add_worker_options, print_verdict
from trainprobe.cli.pages import add_html_option, hand_over, wants_page

EXAMPLES = "  trainprobe nan runs/suspect"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="the recorded run")
    add_worker_options(parser)
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.nonfinite_ranks import find_in_run
    from trainprobe.formats.runs import open_run
    from trainprobe.questions import workforce
    from trainprobe.report.verdict import Verdict

    workers = workforce(options.workers, options.scheduler)
    search = open_run(options.run), Progress("searched"), workers
    if wants_page(options):
        from trainprobe.viewer.one_run import searched

        verdict, subject = searched(*search)
        hand_over(options, subject)
    else:
        verdict = Verdict(find_in_run(*search))
    return print_verdict(verdict, options.json)
