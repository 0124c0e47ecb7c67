"""Find what differs in the set-ups of two trainings."""

import argparse
from pathlib import Path

from trainprobe.cli.output import Progress, add_json_option, print_json, print_text
from trainprobe.cli.pages import add_html_option
from trainprobe.cli.row_reports import print_report, show_report
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe diff-config runs/reference runs/suspect
  trainprobe diff-config megatron.sh trainer.yaml
  trainprobe diff-config --save setups/here launch.sh"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "A and B: runs, saved set-ups, packs of msprobe, launch scripts, or YAML or JSON files"
    add("paths", nargs="*", metavar="PATH", help=text)
    add("--all", action="store_true", help="list every difference, not the first of each topic")
    text = "compare nothing, but save the packages, the environment and the files given"
    add("--save", metavar="FOLDER", help=text)
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    paths = [Path(path).expanduser() for path in options.paths]
    if options.save is not None:
        return _save(Path(options.save).expanduser(), paths, options.json)
    if len(paths) != 2:
        raise TrainprobeError(
            f"diff-config compares two paths, not {len(paths)}. Give A and B, or --save FOLDER."
        )
    from trainprobe.report.setups import SETUP_COLUMNS, SetupReport
    from trainprobe.setups import diff_config

    report = SetupReport(diff_config(paths[0], paths[1], Progress("ranks read")), options.all)
    show_report(options, paths, report, SETUP_COLUMNS)
    return print_report(report, options.json)


def _save(folder: Path, files: list[Path], as_json: bool) -> int:
    from trainprobe.capture.setups.files import static_setup
    from trainprobe.store.layout import setup_file
    from trainprobe.store.setups import write_snapshot

    write_snapshot(folder, 0, static_setup(files))
    if as_json:
        print_json({"status": "done", "files": [str(setup_file(folder, 0))]})
    else:
        print_text(f"Wrote {setup_file(folder, 0)}")
    return 0
