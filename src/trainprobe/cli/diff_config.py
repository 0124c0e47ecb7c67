"""Find what differs in the configurations of two trainings."""

import argparse

from trainprobe.cli import values
from trainprobe.cli.options import TABLES, add_input, add_own, add_reports, one, refuse, switch
from trainprobe.cli.output import Progress, print_answer
from trainprobe.cli.row_reports import present
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe diff-config runs/reference runs/suspect
  trainprobe diff-config megatron.sh trainer.yaml
  trainprobe diff-config --save configs/here launch.sh"""

_OWN = {
    "--all": switch("list every difference, not the first of each topic"),
    "--save": one(
        "DIR", values.output, "compare nothing, but save packages, environment and the files given"
    ),
}


def declare(parser: argparse.ArgumentParser) -> None:
    text = (
        "A and B: runs, saved configurations, packs of msprobe, launch scripts, or settings files"
    )
    add_input(parser, "paths", text, nargs="*")
    add_own(parser, _OWN)
    add_reports(parser, "difference")


def execute(options: argparse.Namespace) -> int:
    if options.save is not None:
        return _save(options)
    if len(options.paths) != 2:
        raise TrainprobeError(
            f"diff-config compares two paths, not {len(options.paths)}. "
            "Give A and B, or --save DIR."
        )
    from trainprobe.api.config import diff_config
    from trainprobe.report.config import CONFIG_COLUMNS, ConfigReport

    a, b = options.paths
    return present(
        options,
        options.paths,
        dict.fromkeys(CONFIG_COLUMNS, str),
        lambda: ConfigReport(diff_config(a, b, Progress("ranks read")), options.all),
    )


def _save(options: argparse.Namespace) -> int:
    from trainprobe.capture.config.files import static_config
    from trainprobe.store.config import write_snapshot
    from trainprobe.store.layout import config_file

    refuse(options, ("--all", "--html", *TABLES), "does not apply to --save. Leave it out")
    options.outputs.claim("--save", file := config_file(options.save, 0))
    write_snapshot(options.save, 0, static_config(options.paths))
    return print_answer(options, {"status": "done", "files": [str(file)]}, f"Wrote {file}")
