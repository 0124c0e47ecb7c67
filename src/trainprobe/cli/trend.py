"""Find when and where a long run went bad, or where two part."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, print_json, print_text
from trainprobe.cli.pages import add_html_option, hand_over, wants_page

EXAMPLES = """\
  trainprobe trend runs/long
  trainprobe trend runs/reference runs/suspect
  trainprobe trend monitor_output --sqlite trend.db"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="what trainprobe's or msprobe's monitor wrote; of two, the reference")
    add("other", nargs="?", help="the suspect: find where its gradients part from the first's")
    add("--sqlite", metavar="FILE", help="write the rows and incidents (of two, the suspect's)")
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.formats.histories import open_history
    from trainprobe.report import contents, history_tables, trend

    runs = [open_history(path) for path in (options.run, options.other) if path is not None]
    data = trend.of_runs(runs, Progress("steps read"))
    if options.sqlite:
        history_tables.write_database(
            Path(options.sqlite).expanduser(), runs[-1], data["incidents"]
        )
    if wants_page(options):
        from trainprobe.viewer.trends import Trends

        hand_over(options, Trends(runs, data))
    if options.json:
        print_json(contents.strict(data))
    else:
        print_text(contents.joined(trend.lines(data)))
    return trend.exit_code(data)
