"""Find an inaccurate operator in one run."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from trainprobe.cli import values
from trainprobe.cli.options import REPLAY, add_input, add_own, add_reports, add_shared, one
from trainprobe.cli.output import Progress, open_tables, print_verdict
from trainprobe.cli.pages import hand_over, wants_page
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.machine import usable_cores

if TYPE_CHECKING:
    from trainprobe.replay.checking import Options
    from trainprobe.schema.run import Run

EXAMPLES = """\
  trainprobe check runs/suspect
  trainprobe check runs/suspect --device npu:0 --import my_kernels --perturb all"""


_MOST_WORKERS = 4  # by default: each holds a framework, and perhaps a device's memory


def declare(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "--out", detail="results and the inputs of failures (default: RUN/check)")
    add_shared(parser, "--resume")
    text = "judge by the results that a second device wrote there for the same run"
    add_own(parser, {"--baseline": one("DIR", values.path, text)})
    declare_replay(parser)
    add_reports(parser, "checked call")


def declare_replay(parser: argparse.ArgumentParser) -> None:
    """What `repro` shares."""
    add_input(parser, "run", "a recorded run")
    group = parser.add_argument_group("replaying", "By default, on the device that was recorded.")
    add_shared(group, *REPLAY)
    add_shared(group, "--workers", detail=f"(default: one a core, up to {_MOST_WORKERS})")


def open_replay(options: argparse.Namespace, folder: Path | None) -> "tuple[Run, Options]":
    from trainprobe.capture.options import parse_patterns
    from trainprobe.formats.runs import open_run
    from trainprobe.replay.checking import Options
    from trainprobe.replay.jobs import PERTURBATIONS, Settings

    path, run = options.run, open_run(options.run)
    if run.is_dump:
        raise TrainprobeError(
            f"{path} was not recorded by trainprobe, and lacks its operators. For a dump, use "
            "`trainprobe msprobe acc_check`, or `op_generate` for a script."
        )
    if folder is None:
        folder = (path.parent if path.is_file() else path) / "check"
        if folder.is_symlink():  # a run that came from elsewhere must not choose where we write
            raise TrainprobeError(f"{folder} is a symbolic link. Remove it, or give `check` -o.")
    modes = set(parse_patterns("--perturb", options.perturb))
    settings = Settings(
        run=str(path),
        device=options.device or "",
        perturb=tuple(mode for mode in PERTURBATIONS if modes & {mode, "all"}),
        imports=tuple(options.imports or ()),
        folder=str(folder),
    )
    return run, Options(
        settings,
        parse_patterns("--include", options.include),
        parse_patterns("--exclude", options.exclude),
        options.workers or min(usable_cores(), _MOST_WORKERS),
        options.timeout,
        progress=Progress("calls replayed"),
    )


def claim_results(options: argparse.Namespace, folder: Path) -> None:
    from trainprobe.replay.ledger import FILE
    from trainprobe.report.own_files import kind_of_own

    options.outputs.claim("--out", folder / FILE)
    if not kind_of_own(folder / FILE):  # or an earlier check has kept these inputs of failures
        options.outputs.claim("--out", *folder.glob("rank*-step*-call*.safetensors"))


def execute(options: argparse.Namespace) -> int:
    from trainprobe.replay.checking import check_run
    from trainprobe.replay.tally import CHECK_COLUMNS
    from trainprobe.report.verdict import Verdict

    run, chosen = open_replay(options, options.out)
    chosen.resume, chosen.baseline = options.resume, options.baseline
    claim_results(options, Path(chosen.settings.folder))
    with open_tables(options, CHECK_COLUMNS) as chosen.tables:
        verdict = Verdict(check_run(run, chosen), run.path)
    if wants_page(options):
        from trainprobe.viewer.one_run import one_run

        hand_over(options, one_run(run, verdict))
    return print_verdict(options, verdict)
