"""Find the origin of the first harmful NaN or Inf."""

import argparse

from trainprobe.cli.options import add_executor, add_input, add_reports, executor_of
from trainprobe.cli.output import Progress, print_verdict
from trainprobe.cli.pages import hand_over, wants_page

EXAMPLES = "  trainprobe nan runs/suspect\n  trainprobe nan runs/suspect --html nan.html"


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "run", "a recorded run, or a dump")
    add_executor(parser)
    add_reports(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.nonfinite.ranks import find_in_run
    from trainprobe.formats.runs import open_run
    from trainprobe.report.verdict import Verdict

    search = open_run(options.run), Progress("searched"), executor_of(options)
    if wants_page(options):
        from trainprobe.viewer.one_run import searched

        verdict, subject = searched(*search)
        hand_over(options, subject)
    else:
        verdict = Verdict(find_in_run(*search), options.run)
    return print_verdict(options, verdict)
