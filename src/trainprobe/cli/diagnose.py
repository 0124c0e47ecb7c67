"""Find ordinary bugs in one run, with nothing to compare it with. Try this first."""

import argparse

from trainprobe.cli.options import (
    add_executor,
    add_input,
    add_own,
    add_reports,
    executor_of,
    several,
)
from trainprobe.cli.output import Progress, print_verdict
from trainprobe.cli.pages import hand_over, wants_page

EXAMPLES = """\
  trainprobe diagnose runs/suspect
  trainprobe diagnose runs/suspect --ignore same-batch --html findings.html"""


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "run", "a recorded run")
    text = "switch off these rules, by the names that a report gives"
    add_own(parser, {"--ignore": several("RULES", str, text)})
    add_executor(parser)
    add_reports(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.diagnose.job import diagnose_run, parse_ignored
    from trainprobe.analysis.nonfinite.search import Trail
    from trainprobe.formats.runs import open_run
    from trainprobe.report.verdict import Verdict

    ignored, run = parse_ignored(options.ignore or ()), open_run(options.run)
    trails: list[Trail] = []
    progress = Progress("ranks read")
    verdict = Verdict(diagnose_run(run, ignored, executor_of(options), progress, trails), run.path)
    if wants_page(options):
        from trainprobe.viewer.one_run import one_run

        hand_over(options, one_run(run, verdict, trails))
    return print_verdict(options, verdict)
