"""Plant a bug in a small transformer, record both runs, and find it."""

import argparse
import sys

from trainprobe.cli.options import add_shared, refuse
from trainprobe.cli.output import print_verdict

EXAMPLES = "  trainprobe demo\n  trainprobe demo -o runs/demo"


def declare(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "--out", detail="the two runs and the page (default: a temporary folder)")
    add_shared(parser, "--overwrite", "--json")


def execute(options: argparse.Namespace) -> int:
    import shlex
    import tempfile
    from pathlib import Path

    from trainprobe.analysis.compare.job import Options
    from trainprobe.capture.frameworks import TORCH
    from trainprobe.formats.runs import open_run
    from trainprobe.viewer.comparison import compared
    from trainprobe.viewer.page import write_page

    if options.out is None:
        refuse(options, ["--overwrite"], "needs a folder. Name it with -o")
    TORCH.require()
    from trainprobe.demo.training import STORY, record_both

    folder = Path(options.out or tempfile.mkdtemp(prefix="trainprobe-demo-"))
    options.outputs.claim("--out", page := folder.absolute() / "verdict.html", only_reports=True)
    print(STORY, end="\n\n", file=sys.stderr)
    reference, suspect = record_both(folder, options.overwrite)
    verdict, subject = compared(open_run(reference), open_run(suspect), Options())
    write_page(page, subject)
    print_verdict(options, verdict)
    if verdict.culprit is None:
        return 3
    sys.stdout.flush()
    paths = shlex.join(map(str, (reference, suspect)))
    print(
        f"\nSee it in a browser: {page}\nThe runs are kept. Try:\n  trainprobe compare {paths}",
        file=sys.stderr,
    )
    return 0  # finding the planted bug is success
