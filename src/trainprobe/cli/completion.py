"""Print a script that completes commands, options and paths in your shell."""

import argparse
import re

from trainprobe.cli import values

EXAMPLES = """\
  trainprobe completion bash > ~/.trainprobe.bash   # and source it in ~/.bashrc
  trainprobe completion zsh > ~/.zfunc/_trainprobe   # a folder on fpath
  trainprobe completion fish > ~/.config/fish/completions/trainprobe.fish"""

_PATHS = (values.path, values.output, values.importable, values.layout)


def declare(parser: argparse.ArgumentParser) -> None:
    shells = "bash", "zsh", "fish"
    parser.add_argument("shell", type=str.lower, choices=shells, help="the shell that will read it")


def execute(options: argparse.Namespace) -> int:
    import shtab

    _add_candidates(parser := options.build_parser(), shtab.FILE)
    script = shtab.complete(parser, options.shell)
    if options.shell == "fish":  # shtab would have it read msprobe's -tp as -t and -p
        script = re.sub(r" -s (?=\w\w)", " -o ", script)
    print(script)
    return 0


def _add_candidates(parser: argparse.ArgumentParser, files: object) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _add_candidates(command, files)
        elif isinstance(action.type, values.Words):
            action.choices = list(action.type.load())
        elif action.type in _PATHS or action.metavar in ("FILE", "SCRIPT"):
            vars(action)["complete"] = files
