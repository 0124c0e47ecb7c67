"""The analyses as users call them: paths in, a verdict out."""

import os

from trainprobe.analysis.comparison import Options, compare_runs
from trainprobe.report.verdict import Verdict
from trainprobe.store.reader import open_run

RunPath = str | os.PathLike[str]


def compare(reference: RunPath, suspect: RunPath) -> Verdict:
    """Find where two recorded runs really part.

    The status is "identical", "rounding", "diverged" or "inconclusive".
    """
    return Verdict(compare_runs(open_run(reference), open_run(suspect), Options()))
