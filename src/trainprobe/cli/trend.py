"""Find when and where a long run went bad, or where two part."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, print_json, print_text

EXAMPLES = """\
  trainprobe trend runs/long
  trainprobe trend runs/reference runs/suspect
  trainprobe trend monitor_output --sqlite trend.db"""

_EXIT_CODES = {"incidents": 1, "diverged": 1, "inconclusive": 3}


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="what trainprobe's or msprobe's monitor wrote; of two, the reference")
    add("other", nargs="?", help="the suspect: find where its gradients part from the first's")
    add("--sqlite", metavar="FILE", help="write the rows and incidents (of two, the suspect's)")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.analysis.trend.parting import contrast
    from trainprobe.analysis.trend.survey import survey
    from trainprobe.formats.histories import open_history
    from trainprobe.report import contents, history_tables, trend

    runs = [open_history(path) for path in (options.run, options.other) if path is not None]
    found = contrast(*runs) if runs[1:] else None  # first, so that the surveys tell what it missed
    surveys = [survey(run, Progress("steps read")) for run in runs]
    data = trend.of_two(found, *surveys) if found else trend.of_one(*surveys)
    if options.sqlite:
        history_tables.write_database(
            Path(options.sqlite).expanduser(), runs[-1], data["incidents"]
        )
    if options.json:
        print_json(contents.strict(data))
    else:
        print_text(contents.joined(trend.lines(data)))
    return _EXIT_CODES.get(data["status"], 0)
