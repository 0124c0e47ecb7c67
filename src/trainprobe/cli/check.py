"""Find an inaccurate operator in one run."""

import argparse
import os
from typing import TYPE_CHECKING

from trainprobe.cli.output import Progress, add_json_option, add_table_options, print_verdict
from trainprobe.cli.pages import add_html_option, hand_over, wants_page

if TYPE_CHECKING:
    from trainprobe.replay.checking import Options

EXAMPLES = """\
  trainprobe check runs/suspect
  trainprobe check runs/suspect --device npu:0 --import my_kernels --perturb all"""


def declare(parser: argparse.ArgumentParser) -> None:
    declare_replay(parser)
    add = parser.add_argument
    add("-o", "--out", metavar="DIR", help="for results and the inputs of failures (RUN/check)")
    add("--resume", action="store_true", help="keep the results that are already there")
    add("--baseline", metavar="DIR", help="judge by a second device's results on the same run")
    add_table_options(parser, "every checked call")
    add_html_option(parser)
    add_json_option(parser)


def declare_replay(parser: argparse.ArgumentParser) -> None:
    """What `repro` shares."""
    add = parser.add_argument
    add("run", help="the recorded run")
    add("--device", help="replay there (default: where it was recorded)")
    add("--import", dest="imports", action="append", metavar="MODULE",
        help="a module or .py file that defines operators, references or a device")  # fmt: skip
    add("--include", action="append", metavar="A,B", help="only these operators and modules")
    add("--exclude", action="append", metavar="A,B", help="not these operators and modules")
    add("--perturb", action="append", metavar="A,B",
        help="also try: precision, noise, bit, swap, repeat, cpu; or all")  # fmt: skip
    add("--workers", type=int, metavar="N", help="processes to replay in (up to 4)")
    add("--timeout", type=float, default=600.0, metavar="SECONDS", help="for one call (600)")


def replay_options(options: argparse.Namespace, folder: str | None) -> "Options":
    from pathlib import Path

    from trainprobe.capture.options import parse_choice, parse_count, parse_patterns
    from trainprobe.formats.runs import open_run
    from trainprobe.replay.checking import Options
    from trainprobe.replay.jobs import PERTURBATIONS, Settings
    from trainprobe.schema.errors import TrainprobeError

    run = Path(options.run).expanduser()
    if open_run(run).is_dump:
        raise TrainprobeError(
            f"{run} was not recorded by trainprobe, and lacks its operators. For a dump, use "
            "`trainprobe msprobe acc_check`, or `op_generate` for a script."
        )
    given = parse_patterns("--perturb", options.perturb)
    modes = {parse_choice("--perturb", mode, (*PERTURBATIONS, "all")) for mode in given}
    if not 0 < options.timeout < 1e6:
        raise TrainprobeError(f"--timeout: give seconds above 0, not {options.timeout}.")
    for name in options.imports or ():
        if name.endswith(".py") and not os.path.isfile(name):
            raise TrainprobeError(
                f"--import: there is no file {name}. "
                "Name a module or a .py file that defines the operators."
            )
    settings = Settings(
        run=str(run),
        device=(options.device or "").strip().lower(),
        perturb=tuple(mode for mode in PERTURBATIONS if modes & {mode, "all"}),
        imports=tuple(options.imports or ()),
        folder=folder or str((run.parent if run.is_file() else run) / "check"),
    )
    workers = min(os.cpu_count() or 1, 4) if options.workers is None else options.workers
    return Options(
        settings,
        parse_patterns("--include", options.include),
        parse_patterns("--exclude", options.exclude),
        parse_count("--workers", workers, 1),
        options.timeout,
        progress=Progress("calls replayed"),
    )


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.cli.output import open_tables
    from trainprobe.formats.runs import open_run
    from trainprobe.replay.checking import check_run
    from trainprobe.replay.tally import CHECK_COLUMNS
    from trainprobe.report.verdict import Verdict

    run, chosen = open_run(options.run), replay_options(options, options.out)
    chosen.resume, chosen.baseline = options.resume, options.baseline and Path(options.baseline)
    with open_tables(options, CHECK_COLUMNS) as chosen.tables:
        verdict = Verdict(check_run(run, chosen))
    if wants_page(options):
        from trainprobe.viewer.one_run import one_run

        hand_over(options, one_run(run, verdict))
    return print_verdict(verdict, options.json)
