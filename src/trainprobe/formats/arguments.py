"""Finds the hyperparameters in the words of a command line."""

import re
from collections.abc import Sequence

from trainprobe.schema.config import POSITIONAL, Settings

_FLAG = re.compile(r"--?[^\W\d]")
_OVERRIDE = re.compile(r"\+{0,2}([^\W\d][\w.@/-]*)=(.*)", re.DOTALL)  # as Hydra writes them


def is_setting(word: str) -> bool:
    return bool(_FLAG.match(word) or _OVERRIDE.fullmatch(word))


def parse_arguments(words: Sequence[str]) -> Settings:
    """`--lr 0.1`, `--lr=0.1`, `--betas 0.9 0.95`, `--bf16`, `optim.lr=0.1` and positionals."""
    found: dict[str, list[str]] = {}
    values: list[str] | None = None
    positionals = 0
    for word in words:
        override = _OVERRIDE.fullmatch(word)
        if _FLAG.match(word):
            name, equals, value = word.lstrip("-").partition("=")
            values = found.setdefault(name, [])  # a flag that is repeated may append
            if equals:
                values.append(value)
                values = None
        elif override and values != []:
            found[override[1]], values = [override[2]], None
        elif word == "--" or (word.endswith(".py") and values != []):
            values = None
        elif values is not None:
            values.append(word)
        else:
            positionals += 1
            found[f"{POSITIONAL}{positionals}"] = [word]
    return {name: " ".join(given) if given else "true" for name, given in found.items()}
