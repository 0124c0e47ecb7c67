"""Plant a bug in a small transformer, record both runs, and find it."""

import argparse
import sys

from trainprobe.cli.output import add_json_option, print_verdict

EXAMPLES = "  trainprobe demo\n  trainprobe demo -o runs/demo"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--out", metavar="DIR", help="where to keep the two runs and the page"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace runs that are there")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    import shlex
    import tempfile
    from pathlib import Path

    from trainprobe.analysis.comparison import Options
    from trainprobe.formats.runs import open_run
    from trainprobe.session import require_torch
    from trainprobe.viewer.comparison import compared
    from trainprobe.viewer.page import write_page

    require_torch()
    from trainprobe.demo.training import STORY, record_both

    folder = Path(options.out or tempfile.mkdtemp(prefix="trainprobe-demo-"))
    print(STORY, end="\n\n", file=sys.stderr)
    reference, suspect = record_both(folder, options.overwrite)
    verdict, subject = compared(open_run(reference), open_run(suspect), Options())
    write_page(page := folder.absolute() / "verdict.html", subject)
    print_verdict(verdict, options.json)
    if verdict.culprit is None:
        return 3
    sys.stdout.flush()
    paths = shlex.quote(str(reference)), shlex.quote(str(suspect))
    print(
        f"\nSee it in a browser: {page}\n"
        f"The runs are kept. Try:\n  trainprobe compare {paths[0]} {paths[1]}\n"
        f"  trainprobe show {paths[1]} --call {verdict.culprit.call}",
        file=sys.stderr,
    )
    return 0  # finding the planted bug is success
