"""The kinds of value that options take. Each is read one way, whichever command is given it."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path

_Value = TypeVar("_Value")


def path(text: str) -> Path:
    if not text:  # an unset variable in a script
        raise ArgumentTypeError("the path is empty. Give a file or a folder")
    return user_path(text)


def output(text: str) -> Path:
    """A path that is written to."""
    return path(text)


def importable(text: str) -> str:
    if not text.endswith(".py"):
        return text
    if not os.path.isfile(file := path(text)):
        raise ArgumentTypeError(f"there is no file {text}. Name a module or a .py file")
    return str(file)


def layout(text: str) -> str:
    """A file, or a line of sizes. It is read along with the job that it describes."""
    return os.path.expanduser(text)


def name(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("it is empty. Give a value, or leave the option out")
    return text


def device(text: str) -> str:
    return name(text).strip().lower()


def number(text: str) -> int:
    return _whole(text, 0)


def count(text: str) -> int:
    return _whole(text, 1)


def numbers(text: str) -> str:
    from trainprobe.capture.options import parse_numbers

    return str(_as_in_python(parse_numbers, text))


def size(text: str) -> int:
    from trainprobe.capture.options import parse_size

    return _as_in_python(parse_size, text)


def seconds(text: str) -> float:
    if not 0 < (value := _real(text)) < 1e6:
        raise ArgumentTypeError(f"cannot read {text!r}. Give seconds above 0")
    return value


def positive(text: str) -> float:
    if not 1e-9 < (value := _real(text)) < 1e12:
        raise ArgumentTypeError(f"cannot read {text!r}. Give a number above 0")
    return value


def percent(text: str) -> float:
    if not 0 <= (value := _real(text.removesuffix("%"))) < 1e9:
        raise ArgumentTypeError(f"cannot read {text!r}. Give a percentage, such as 5")
    return value


def nats(text: str) -> float:
    if not (value := _real(text)) >= 0:
        raise ArgumentTypeError(f"cannot read {text!r}. Give 0 or more, such as 0.02")
    return value


class Words:
    """One of a few words, or several with commas. `load` may import what `--help` must not."""

    def __init__(self, load: Callable[[], Iterable[str]], is_list: bool = False) -> None:
        self.load, self.is_list = load, is_list

    def __call__(self, text: str) -> str:
        known = list(self.load())
        given = [word.strip().lower().replace("-", "_") for word in text.split(",")]
        if unknown := [word for word in given if word not in known]:
            raise ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        if len(given) > 1 and not self.is_list:
            raise ArgumentTypeError(f"give only one of {', '.join(known)}")
        return ",".join(given)


def _whole(text: str, least: int) -> int:
    if not (text.strip().isdecimal() and len(text) < 21 and int(text) >= least):
        raise ArgumentTypeError(f"cannot read {text!r}. Give a whole number from {least}")
    return int(text)


def _real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")


def _as_in_python(parse: Callable[[str, str], _Value], text: str) -> _Value:
    try:
        return parse("", text)
    except TrainprobeError as error:  # the parser puts the flag where the keyword would stand
        raise ArgumentTypeError(str(error).removeprefix(": ")) from None
