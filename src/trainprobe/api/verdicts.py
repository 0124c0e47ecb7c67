"""The analyses as users call them: paths in, a verdict out."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from trainprobe.analysis.compare.align.excerpts import narrowed
from trainprobe.analysis.compare.job import Comparison, Options, compare_rank_by_rank
from trainprobe.analysis.compare.one_run import compare_rollouts
from trainprobe.analysis.compare.resuming.offset import find_resumption, have_other_steps
from trainprobe.analysis.compare.resuming.unrestored import with_unrestored
from trainprobe.analysis.config.explaining import explaining_differences
from trainprobe.analysis.diagnose.job import diagnose_run, parse_ignored
from trainprobe.analysis.layouts.across import behind_clipping, compare_across
from trainprobe.analysis.layouts.recognition import differ_in_layout
from trainprobe.analysis.nonfinite.ranks import find_in_run
from trainprobe.capture.options import parse_count
from trainprobe.formats.mapping import given_mapping
from trainprobe.formats.msprobe.module_mapping import msprobe_mapping
from trainprobe.formats.parallel import GivenLayout, read_layout
from trainprobe.formats.runs import open_run
from trainprobe.report.config import mention
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Outcome
from trainprobe.schema.paths import user_path
from trainprobe.schema.run import Run
from trainprobe.workers.executor import Executor, runner_for_runs

RunPath = str | os.PathLike[str]


def compare(
    reference: RunPath,
    suspect: RunPath | None = None,
    *,
    noise: RunPath | Iterable[RunPath] = (),
    mapping: RunPath | Mapping[str, str] | None = None,
    layout: GivenLayout | None = None,
    reference_layout: GivenLayout | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Verdict:
    """Find where two recorded runs diverge by more than rounding explains.

    The status is "identical", "rounding", "diverged" or "inconclusive".

    Args:
        reference: The run that is trusted.
        suspect: The run in question. Without one, the tokens that `reference` has generated are
            compared with the same tokens as it trains on them, which needs `per_token=True`.
        noise: Runs known to be healthy, set up like the suspect. They calibrate the bounds.
        mapping: The suspect's modules to the reference's, as a dictionary or a YAML or JSON
            file. Needed only where names, structure and weights do not show it.
        layout: The suspect's parallel layout, if it was recorded without. Needs saved tensors.
        reference_layout: The same for the reference.
        workers: Processes to spread the ranks over. By default, one a core for large runs.
        scheduler: The address of a Dask cluster to use instead.
    """
    if suspect is None:
        if noise or mapping or layout or reference_layout:
            raise TrainprobeError("noise, mapping and layouts need two runs. Give the suspect too.")
        run = open_run(reference)
        return Verdict(compare_rollouts(run), run.path)
    runs = open_run(reference), open_run(suspect)
    options = comparison_options(runs, noise, mapping, (reference_layout, layout))
    options.executor = parse_executor(workers, scheduler)
    return comparison_verdict(*runs, options)


def compare_runs(reference: Run, suspect: Run, options: Options) -> Comparison:
    runs = narrowed(reference, suspect)
    # Looking for an offset reads a step of each run once more, so it waits for a reason.
    is_early = bool(options.receiver()) or have_other_steps(*runs)
    resumption = find_resumption(*runs) if is_early else None
    if resumption is None:
        comparison = _compare_steps(runs, options)
        culprit = comparison.outcome.culprit
        if is_early or not (culprit and culprit.phase == "parameter"):
            return comparison
        if (resumption := find_resumption(*runs)) is None:
            return comparison
    options.is_resumed = True
    comparison = _compare_steps(resumption.runs, options)
    return replace_fields(comparison, outcome=with_unrestored(comparison.outcome, resumption))


def _compare_steps(runs: tuple[Run, Run], options: Options) -> Comparison:
    reference, suspect = runs
    has_dump = reference.is_dump or suspect.is_dump
    if has_dump and any(options.layouts):
        raise TrainprobeError(
            "a dump cannot be merged across layouts. Record with `trainprobe run`."
        )
    with runner_for_runs(options.executor, reference, suspect) as runner:
        if not (any(options.layouts) or (not has_dump and differ_in_layout(reference, suspect))):
            found = replace_fields(compare_rank_by_rank(*runs, options, runner), runs=runs)
            if options.noise or not found.has_trainer:
                return found
            return replace_fields(
                found, outcome=behind_clipping(runs, found.outcome, options, runner)
            )
        if options.noise:
            raise TrainprobeError("noise runs cannot be used across layouts. Leave them out.")
        return Comparison(compare_across(runs, options, runner), runs=runs)


def comparison_verdict(reference: Run, suspect: Run, options: Options) -> Verdict:
    return verdict_of(compare_runs(reference, suspect, options).outcome, reference, suspect)


def verdict_of(outcome: Outcome, reference: Run, suspect: Run) -> Verdict:
    """With a note on the differences in configuration that could explain the finding."""
    if differences := explaining_differences(outcome, reference, suspect):
        note = mention(differences, outcome.culprit is not None)
        outcome = replace(outcome, notes=(*outcome.notes, note))
    return Verdict(outcome, suspect.path)


def diagnose(
    run: RunPath,
    *,
    ignore: str | Iterable[str] = (),
    workers: int | None = None,
    scheduler: str | None = None,
) -> Verdict:
    """Find ordinary bugs in one run: in its loop, its loss, its precision and its ranks.

    The status is "clean", "faulty" or "inconclusive". `culprit` is the worst finding, and `further`
    has the others.

    Args:
        run: A recorded run, or a dump.
        ignore: Rules to switch off, by their names in docs/diagnose.md.
        workers: Processes to spread the ranks over. By default, one a core for large runs.
        scheduler: The address of a Dask cluster to use instead.
    """
    ignored, opened = parse_ignored(ignore), open_run(run)
    return Verdict(diagnose_run(opened, ignored, parse_executor(workers, scheduler)), opened.path)


def find_nonfinite(
    run: RunPath, *, workers: int | None = None, scheduler: str | None = None
) -> Verdict:
    """Find the origin of the first harmful NaN or Inf.

    The status is "clean", "nonfinite" or "inconclusive".

    Args:
        run: A recorded run, or a dump.
        workers: Processes to spread the ranks over. By default, one a core for large runs.
        scheduler: The address of a Dask cluster to use instead.
    """
    opened = open_run(run)
    return Verdict(find_in_run(opened, None, parse_executor(workers, scheduler)), opened.path)


def parse_executor(workers: int | None, scheduler: str | None) -> Executor:
    return Executor(None if workers is None else parse_count("workers", workers, 1), scheduler)


def comparison_options(
    runs: tuple[Run, Run],
    noise: RunPath | Iterable[RunPath],
    mapping: RunPath | Mapping[str, str] | None,
    layouts: tuple[GivenLayout | None, GivenLayout | None] = (None, None),
) -> Options:
    paths = [noise] if isinstance(noise, str | os.PathLike) else noise
    theirs, ours = (None if given is None else read_layout(given) for given in layouts)
    options = Options(noise=[open_run(path) for path in paths], layouts=(theirs, ours))
    if isinstance(mapping, str | os.PathLike):
        options.mapping = msprobe_mapping(user_path(mapping), *runs)
    options.mapping = options.mapping or given_mapping(mapping)
    return options
