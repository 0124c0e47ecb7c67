"""Look at a run, a comparison, a trend or a profile in the browser."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from trainprobe.cli import compare, values
from trainprobe.cli.options import (
    PAIRING,
    add_executor,
    add_input,
    add_own,
    add_shared,
    given,
    keyword_of,
    one,
)
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.viewer.subject import Subject

EXAMPLES = """\
  trainprobe view runs/reference runs/suspect
  trainprobe view runs/long
  trainprobe view yesterday/ today/ --html slower.html"""


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "path", "whatever another command reads; of two, the reference")
    add_input(parser, "other", "the suspect", nargs="?")
    either = parser.add_mutually_exclusive_group()
    text = "listen on this port of loopback (default: any free one)"
    add_own(either, {"--port": one("N", values.number, text)})
    add_shared(either, "--html", detail="instead of serving it")
    add_shared(parser, "--overwrite")
    compare.declare_pairing(parser)
    add_executor(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.viewer.detection import COMMANDS, kind_of_inputs

    paths = [path for path in (options.path, options.other) if path is not None]
    kind = kind_of_inputs(paths)
    if (command := COMMANDS[kind][len(paths) - 1]) is None:
        raise TrainprobeError(f"{paths[0]} is a {kind}, which is shown against another. Give two.")
    if command == "nan" and _can_be_diagnosed(paths[0]):
        command = "diagnose"  # which includes what `nan` finds
    against = [f"--against={paths.pop(0)}"] if command == "profile" and paths[1:] else []
    asked = options.build_parser([command]).parse_args([command, *against, "--", *map(str, paths)])
    for flag, value in given(options, (*PAIRING, "--workers", "--scheduler", "--html")).items():
        if keyword_of(flag) not in asked:
            raise TrainprobeError(f"{flag} does not apply to this {kind}. Leave it out.")
        setattr(asked, keyword_of(flag), value)
    subjects: list[Subject] = []
    if options.html is None:
        asked.served = subjects
    code: int = asked.execute(asked)
    for subject in subjects:
        _serve(subject, options.port or 0)
    return code


def _can_be_diagnosed(path: Path) -> bool:
    from trainprobe.analysis.diagnose.job import has_whole_steps
    from trainprobe.formats.runs import open_run

    return has_whole_steps(open_run(path))


def _serve(subject: "Subject", port: int) -> None:
    from trainprobe.viewer.server import Server

    with Server(subject, port) as server:
        try:
            print(f"\nOpen {server.address}", flush=True)
            number = server.server_address[1]
            tunnel = f"ssh -L {number}:127.0.0.1:{number} HOST"
            print(f"From another machine, first: {tunnel}\nCtrl-C ends it.", file=sys.stderr)
            server.serve_forever()
        except KeyboardInterrupt:
            pass
