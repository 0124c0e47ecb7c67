"""The analyses as users call them: paths in, a verdict out."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainprobe.analysis.comparison import Options, compare_runs
from trainprobe.analysis.nonfinite import find_in_run
from trainprobe.formats.mapping import ModuleMapping, read_mapping
from trainprobe.report.verdict import Verdict
from trainprobe.store.reader import open_run

RunPath = str | os.PathLike[str]


def compare(
    reference: RunPath,
    suspect: RunPath,
    *,
    noise: RunPath | Iterable[RunPath] = (),
    mapping: RunPath | Mapping[str, str] | None = None,
) -> Verdict:
    """Find where two recorded runs really part.

    The status is "identical", "rounding", "diverged" or "inconclusive".

    Args:
        reference: The run that is trusted.
        suspect: The run in question.
        noise: Runs known to be healthy, set up like the suspect. They calibrate the bounds.
        mapping: The suspect's modules to the reference's, as a dictionary or a YAML or JSON
            file. Needed only where names, structure and weights do not show it.
    """
    options = comparison_options(noise, mapping)
    return Verdict(compare_runs(open_run(reference), open_run(suspect), options))


def find_nonfinite(run: RunPath) -> Verdict:
    """Find where the first harmful NaN or Inf was born.

    The status is "clean", "nonfinite" or "inconclusive".
    """
    return Verdict(find_in_run(open_run(run)))


def comparison_options(
    noise: RunPath | Iterable[RunPath], mapping: RunPath | Mapping[str, str] | None
) -> Options:
    paths = [noise] if isinstance(noise, str | os.PathLike) else noise
    options = Options(noise=[open_run(path) for path in paths])
    if isinstance(mapping, Mapping):
        options.mapping = ModuleMapping(mapping, "mapping")
    elif mapping is not None:
        options.mapping = read_mapping(Path(mapping).expanduser())
    return options
