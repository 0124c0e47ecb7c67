"""Look at a run, a comparison, a trend or a profile in the browser."""

import argparse
import sys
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

# By the kind and the number of inputs.
_COMMANDS = {
    ("run", 1): "nan",
    ("run", 2): "compare",
    ("saved values", 2): "compare",
    ("monitored run", 1): "trend",
    ("monitored run", 2): "trend",
    ("profile", 1): "profile",
    ("profile", 2): "profile",
    ("checkpoint", 2): "diff-weights",
    ("configuration", 2): "diff-config",
}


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
    from trainprobe.viewer.detection import kind_of_inputs

    paths = [path for path in (options.path, options.other) if path is not None]
    kind = kind_of_inputs(paths)
    if (command := _COMMANDS.get((kind, len(paths)))) is None:
        raise TrainprobeError(f"{paths[0]} is a {kind}, which is shown against another. Give two.")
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
