"""The `trainprobe` command. Commands import what they need only when they run."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from trainprobe import __version__
from trainprobe.cli import (
    check,
    compare,
    demo,
    diff_config,
    diff_weights,
    export,
    msprobe,
    nan,
    profile,
    ranks,
    repro,
    run,
    show,
    trend,
    view,
)
from trainprobe.schema.errors import TrainprobeError

_COMMANDS = {
    "demo": demo,
    "run": run,
    "compare": compare,
    "nan": nan,
    "ranks": ranks,
    "check": check,
    "repro": repro,
    "show": show,
    "trend": trend,
    "diff-config": diff_config,
    "diff-weights": diff_weights,
    "profile": profile,
    "view": view,
    "export": export,
    "msprobe": msprobe,
}
_BAD_INPUT, _INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainprobeError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trainprobe",
        description="Finds where and why a run parts from its reference, turns NaN or is slow.",
        epilog="Exit codes: 0 nothing found, 1 a finding, 2 bad input, 3 inconclusive.\n\n"
        "example:\n  trainprobe demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trainprobe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"examples:\n{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a later option must not change what a script's flag means
        )
        module.declare(command)
        command.set_defaults(execute=module.execute)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        parser = _parser()
        options = parser.parse_args(given)
        if "execute" not in options:
            parser.print_help()
            return _BAD_INPUT
        code: int = options.execute(options)
        sys.stdout.flush()
        return code
    except TrainprobeError as error:
        print(f"trainprobe: {error}", file=sys.stderr)
        if "--json" in given and given[0] != "run":
            print(json.dumps({"status": "error", "culprit": None, "error": str(error)}))
        return _BAD_INPUT
    except BrokenPipeError:  # `trainprobe show ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _INTERRUPTED
