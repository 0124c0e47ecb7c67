"""Find where two recorded runs diverge by more than rounding explains."""

import argparse

from trainprobe.cli import values
from trainprobe.cli.options import (
    PAIRING,
    TABLES,
    add_executor,
    add_input,
    add_own,
    add_reports,
    add_shared,
    executor_of,
    given,
    one,
    refuse,
    several,
    switch,
)
from trainprobe.cli.output import Progress, open_tables, print_aside, print_verdict
from trainprobe.cli.pages import hand_over, wants_page
from trainprobe.cli.row_reports import present
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe compare runs/reference runs/suspect
  trainprobe compare runs/fp32 runs/bf16 --noise runs/bf16-healthy --xlsx all.xlsx
  trainprobe compare runs/reference runs/suspect --html verdict.html
  trainprobe compare runs/rl
  trainprobe compare runs/rl runs/rl --pair log_probs=rollout_log_probs --mask response_mask"""

_OF_SAVED_VALUES = {
    "--saved-values": switch("compare only these, such as tokens and log-probabilities"),
    "--pair": several(
        "KEY=KEY", values.name, "compare only the suspect's KEY with the reference's"
    ),
    "--mask": one("KEY", values.name, "the saved value that is 0 where tokens are padding"),
    "--max-gap": one("NATS", values.nats, "the mean log-probability gap to accept"),
}


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "reference", "the run or dump that is trusted")
    text = "the one in question; without it, the run's rollouts are compared with its training"
    add_input(parser, "suspect", text, nargs="?")
    declare_pairing(parser)
    add_executor(parser)
    add_reports(parser, "compared value")
    text = "Those of run.save(), or in SingleSave's folders. Each option implies the first."
    add_own(parser.add_argument_group("saved values", text), _OF_SAVED_VALUES)


def declare_pairing(parser: argparse.ArgumentParser) -> None:
    """What `view` shares."""
    add_shared(parser, "--noise", "--mapping")
    add_shared(parser, "--layout", detail="(the suspect's, if it was recorded without)")
    add_shared(parser, "--reference-layout")


def execute(options: argparse.Namespace) -> int:
    from trainprobe.formats.saved_values import is_single_save

    if options.suspect is None:
        return _compare_rollouts(options)
    paths = options.reference, options.suspect
    if given(options, _OF_SAVED_VALUES) or any(map(is_single_save, paths)):
        return _compare_values(options)
    return _compare_runs(options)


def _compare_rollouts(options: argparse.Namespace) -> int:
    from trainprobe.analysis.compare.one_run import compare_rollouts
    from trainprobe.formats.runs import open_run
    from trainprobe.report.verdict import Verdict

    of_two = *PAIRING, *TABLES, *_OF_SAVED_VALUES, "--workers", "--scheduler"
    refuse(options, of_two, "needs two runs. Give the suspect too")
    run = open_run(options.reference)
    verdict = Verdict(compare_rollouts(run), run.path)
    if wants_page(options):
        from trainprobe.viewer.one_run import one_run

        hand_over(options, one_run(run, verdict))
    return print_verdict(options, verdict)


def _compare_values(options: argparse.Namespace) -> int:
    from trainprobe.analysis.saved_values.comparison import (
        ValueOptions,
        compare_values,
        open_values,
    )
    from trainprobe.report.saved_values import VALUE_COLUMNS, ValuesReport

    unused = *PAIRING, "--workers", "--scheduler"
    refuse(options, unused, "does not apply to saved values. Leave it out")
    # A key alone is paired with itself.
    pairs = {text.partition("=")[0]: text.split("=", 1)[-1] for text in options.pair or ()}
    if len(pairs) < len(options.pair or ()):
        raise TrainprobeError("--pair has one of the suspect's keys twice. Compare one at a time.")
    settings = ValueOptions(pairs, options.mask, options.max_gap, progress=Progress("compared"))
    paths = options.reference, options.suspect
    reference, suspect = map(open_values, paths)
    return present(
        options,
        paths,
        VALUE_COLUMNS,
        lambda: ValuesReport(compare_values(reference, suspect, settings)),
    )


def _compare_runs(options: argparse.Namespace) -> int:
    from trainprobe.analysis.compare.rows import COMPARISON_COLUMNS, ComparisonTables
    from trainprobe.api.verdicts import comparison_options, comparison_verdict
    from trainprobe.formats.runs import open_run

    runs = open_run(options.reference), open_run(options.suspect)
    layouts = options.reference_layout, options.layout
    settings = comparison_options(runs, options.noise or (), options.mapping, layouts)
    settings.executor, settings.progress = executor_of(options), Progress("compared")
    if given(options, TABLES) and (options.scheduler or (options.workers or 1) > 1):
        print_aside(
            "a table's rows are made by one process, which leaves the workers little to do."
        )
    with open_tables(options, COMPARISON_COLUMNS) as tables:
        rows = ComparisonTables(tables)
        settings.receive = rows.add_step if tables else None
        if wants_page(options):
            from trainprobe.viewer.comparison import compared

            verdict, subject = compared(*runs, settings)
            hand_over(options, subject)
        else:
            verdict = comparison_verdict(*runs, settings)
        rows.add_culprits((verdict.culprit, *verdict.further))
    return print_verdict(options, verdict)
