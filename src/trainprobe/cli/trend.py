"""Find when and where a long run went bad, or where two runs diverge."""

import argparse

from trainprobe.cli import values
from trainprobe.cli.options import add_input, add_own, add_reports, one
from trainprobe.cli.output import Progress, print_answer
from trainprobe.cli.pages import hand_over, wants_page

EXAMPLES = """\
  trainprobe trend runs/long
  trainprobe trend runs/long-reference runs/long
  trainprobe trend monitor_output --sqlite trend.db"""


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "run", "what trainprobe's or msprobe's monitor wrote; of two, the reference")
    add_input(
        parser, "other", "the suspect: find where its gradients diverge from RUN's", nargs="?"
    )
    text = "write the rows and incidents as a database (of two runs, the suspect's)"
    add_own(add_reports(parser), {"--sqlite": one("FILE", values.output, text)})


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.trend.verdict import decide
    from trainprobe.formats.histories import open_history
    from trainprobe.report import contents, history_tables, trend

    runs = [open_history(path) for path in (options.run, options.other) if path is not None]
    outcome = decide(runs, Progress("steps read"))
    data = trend.of_outcome(runs, outcome)
    if options.sqlite:
        history_tables.write_database(options.sqlite, runs[-1], data["incidents"])
    if wants_page(options):
        from trainprobe.viewer.trends import Trends

        hand_over(options, Trends(runs, data, outcome.contrasts))
    text = contents.joined(trend.lines(data))
    return print_answer(options, contents.strict(data), text, trend.exit_code(data))
