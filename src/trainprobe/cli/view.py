"""Look at a run, a comparison, a trend or a profile in the browser."""

import argparse
import sys
from typing import TYPE_CHECKING

from trainprobe.cli import compare, diff_config, diff_weights, nan, profile, trend
from trainprobe.cli.output import add_worker_options
from trainprobe.cli.pages import add_html_option
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.viewer.subject import Subject

EXAMPLES = """\
  trainprobe view runs/reference runs/suspect
  trainprobe view runs/long
  trainprobe view yesterday/ today/ --html slower.html"""

_COMMANDS = {
    ("run", 1): nan,
    ("run", 2): compare,
    ("saved values", 2): compare,
    ("monitored run", 1): trend,
    ("monitored run", 2): trend,
    ("profile", 1): profile,
    ("profile", 2): profile,
    ("checkpoint", 2): diff_weights,
    ("set-up", 2): diff_config,
}
_HANDED_ON = ("noise", "mapping", "layout", "reference_layout", "workers", "scheduler", "html")


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", help="whatever another command reads; of two, the reference")
    add("other", nargs="?", help="the suspect")
    add("--port", type=int, default=0, help="to listen on, on loopback (any free one)")
    add_html_option(parser)
    compare.declare_pairing(parser)
    add_worker_options(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.viewer.detection import kind_of_inputs

    paths = [Path(path).expanduser() for path in (options.path, options.other) if path is not None]
    kind = kind_of_inputs(paths)
    if (command := _COMMANDS.get((kind, len(paths)))) is None:
        raise TrainprobeError(f"{paths[0]} is a {kind}, which is shown against another. Give two.")
    given = [f"--against={paths[0]}"] * (command is profile and len(paths) == 2)
    parser = argparse.ArgumentParser()
    command.declare(parser)
    asked = parser.parse_args([*given, "--", *map(str, paths[len(given) :])])
    for name in _HANDED_ON:
        if (value := getattr(options, name)) is not None:
            if name not in asked:
                flag = name.replace("_", "-")
                raise TrainprobeError(f"--{flag} does not apply to this {kind}. Leave it out.")
            setattr(asked, name, value)
    asked.served = None if options.html else []
    code: int = command.execute(asked)
    for subject in asked.served or ():
        _serve(subject, options.port)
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
