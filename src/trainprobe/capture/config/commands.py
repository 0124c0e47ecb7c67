"""Finds the hyperparameters in a command line or a shell script. Nothing is run."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from trainprobe.capture.config.arithmetic import calculated
from trainprobe.schema.config import POSITIONAL, Settings
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.setting_names import VARIABLES

_MAX_EXPANSION = 1_000_000  # characters, over the whole script
_LONGEST_NAME = 1000  # of a program: matching takes quadratic time
_FLAG = re.compile(r"--?[^\W\d]")
_OVERRIDE = re.compile(r"\+{0,2}([^\W\d][\w.@/-]*)=(.*)", re.DOTALL)  # as Hydra writes them
_PROGRAM = re.compile(
    r"(.*/)?(python[\d.]*|torchrun|msrun|deepspeed|accelerate|mpirun|srun|swift|llamafactory-cli"
    r"|horovodrun|mpiexec|[^=]+\.py)"
)
# Common words, and unknown variables, start a training only as a command's first word.
_COMMAND = re.compile(r"(.*/)?(\S*[-_]train|tune|axolotl|litgpt|yolo|bash|sh|\S+\.sh)|\$\S+")
_DECLARING = {"export", "local", "declare", "readonly", "env", "then", "else", "do"}
_DEFAULT = re.compile(r"\$\{(\w+):?=([^{}]*)\}")
_ARITHMETIC = re.compile(r"\$\(\(((?:[^()]|\([^()]{0,200}\)){1,200})\)\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[[@*]\])?(?::?[-=]([^{}]*))?\})")
_QUOTED = r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'"""
_TOKEN = re.compile(
    r"#[^\n]*|(?P<end>[\n;|&])|\d?[<>]+&?[ \t]*[^\s;|&]*"
    rf"|(?P<array>\w{{1,100}}\+?=)\((?P<items>(?:#[^\n]*\n|{_QUOTED}|[^()\"'\\#]|(?<=\S)#)*?)\)"
    rf"|(?P<word>(?:{_QUOTED}|\$\((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)|[^\s;|&<>])+)",
    re.DOTALL,
)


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


def parse_script(text: str, path: Path) -> tuple[Settings, Settings]:
    """The arguments of the commands that start a training, and the script's variables.

    Conditions and loops are not followed: the last assignment before a command counts.
    """
    variables: Settings = {}
    settings: Settings = {}
    room = _MAX_EXPANSION

    def value_of(match: re.Match[str]) -> str:
        nonlocal room
        value = variables.get(match[1] or match[2], match[0] if match[3] is None else match[3])
        if (room := room - len(value)) < 0:
            raise TrainprobeError(
                f"the variables of {path} expand to more than {_MAX_EXPANSION:,} characters. "
                "Is it the right file?"
            )
        return value

    for command in _commands(text.replace("\\\n", " ")):
        words: list[str] = []
        for word in command:
            for name, value in _DEFAULT.findall(word):
                variables.setdefault(name, _VARIABLE.sub(value_of, value))
            expanded = _VARIABLE.sub(value_of, word)
            expanded = _ARITHMETIC.sub(lambda m: calculated(m[1], variables) or m[0], expanded)
            assignment = _ASSIGNMENT.fullmatch(expanded)
            if assignment and all(each in _DECLARING or each[:1] == "-" for each in words):
                name, appends, value = assignment.groups()
                before = variables.get(name, "") + " " if appends else ""
                variables[name] = before + " ".join(_split(value))
            else:
                words += _split(expanded.strip('"') if "[@]" in word else expanded)
        for name, value in parse_arguments(_arguments(words)).items():
            # Another command of the script has it too.
            settings[name if settings.get(name, value) == value else f"{name} (again)"] = value
    listed = {name: value for name, value in variables.items() if name in VARIABLES}
    return settings | listed, variables


def _arguments(words: list[str]) -> list[str]:
    """None, unless the command starts a training."""
    if not words or words[0] in ("echo", "cp", "cat", "which", "pip"):
        return []
    for at, (shell, flag) in enumerate(pairwise(words[:-1])):
        if shell.rpartition("/")[2] in ("bash", "sh") and flag in ("-c", "-lc"):
            words = [*words[:at], *_split(words[at + 2])]
            break
    names = [word[-_LONGEST_NAME:] for word in words]
    start = next((i for i, name in enumerate(names) if _PROGRAM.fullmatch(name)), None)
    if start is None:
        has_settings = any(_FLAG.match(word) or _OVERRIDE.fullmatch(word) for word in words)
        start = 1 if has_settings and _COMMAND.fullmatch(names[0]) else len(words)
    return [word for word in words[start:] if not _is_program(word)]


def _is_program(word: str) -> bool:
    is_launcher = bool(_PROGRAM.fullmatch(word[-_LONGEST_NAME:])) and not word.endswith(".py")
    return is_launcher or word in ("launch", "-u")  # accelerate launch, python -u


def _commands(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        if token["array"]:
            items = " ".join(word for line in _commands(token["items"]) for word in line)
            words.append(token["array"] + items)
        elif token["word"]:
            words.append(token["word"])
        elif token["end"] and words:
            yield words
            words = []


def _split(text: str) -> list[str]:
    if not any(mark in text for mark in "\"'\\"):
        return text.split()
    try:
        return shlex.split(text)
    except ValueError:  # an apostrophe in a here-document, or in a variable's value
        return text.split()
