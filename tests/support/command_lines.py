"""The real parser's commands, and command lines as they stand in help and docs."""

import argparse
import shlex

from trainprobe.cli.parser import build_parser


def all_parsers(parser=None):
    """By name, such as `trainprobe msprobe compare`. An alias adds none."""
    parser = parser or build_parser()
    found = {parser.prog: parser}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= all_parsers(command)
    return found


def own_arguments(line):
    """What trainprobe gets of a shell line, also behind a launcher. None if it is not called."""
    words = shlex.split(line, comments=True)
    words = words[: words.index(">")] if ">" in words else words
    calls = [at for at, word in enumerate(words) if word.rpartition("/")[2] == "trainprobe"]
    return words[calls[0] + 1 :] if calls else None
