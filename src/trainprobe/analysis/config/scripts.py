"""Compares scripts line by line, without what only says where the results go."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from trainprobe.analysis.config.redacted import lines_agree
from trainprobe.schema.config import WARNING, Difference
from trainprobe.schema.hidden import without_digests
from trainprobe.schema.setting_names import is_bookkeeping

_SHOWN = 120
_COMMENT = re.compile(r"\s#")  # after a line's last quote
_DOCSTRING = re.compile(r"\s*r?(\"{3}|'{3}).*\1")
_SETTING = re.compile(
    r"""(?<![\w-])([\w.-]{1,60})(["']\]? ?[=:] ?| ?= ?| )(?=(?!-)(f?"[^"]*"|f?'[^']*'|[^\s,)]+))"""
)
_WRITES = re.compile(
    r"\b(record|monitor|save_setup|SummaryWriter|wandb\.init|torch\.save|makedirs|mkdir)\("
)
_LITERAL = re.compile(r"""(?<![=\w])f?("[^"]*"|'[^']*')|(?<=name=)f?("[^"]*"|'[^']*')""")
_SHELL_OUTPUT = re.compile(r"(?<![\w-])[\d&]?>>? ?[^\s;|&]+|\btee( -a)? \S+|^\s*mkdir [^;|&]*")
# Not with `export`, since the training may read that variable itself.
_ASSIGNMENT = re.compile(r"(\w+)=(?:\"[^\"]*\"|'[^']*'|\$\([^()]*\)|[^\s;])*")
_MOST_ROUNDS = 4  # of variables that are made of variables


class _Line(NamedTuple):
    number: int
    counted: str
    text: str | None


_END = _Line(0, "", None)


def script_differences(a: dict[str, str], b: dict[str, str]) -> Iterator[Difference]:
    """Scripts pair by name, and the others of one language in their order."""
    pairs: list[tuple[str | None, str | None]] = [(name, name) for name in a if name in b]
    for is_python in True, False:
        left = [n for n in a if n not in b and n.endswith(".py") == is_python]
        pairs += zip_longest(left, [n for n in b if n not in a and n.endswith(".py") == is_python])
    for one, other in pairs:
        if one is None or other is None:
            name = one or other or ""
            yield Difference(
                topic="scripts", level=WARNING, name=name, a=one, b=other, is_judged=False
            )
            continue
        lines = zip_longest(code_lines(one, a[one]), code_lines(other, b[other]), fillvalue=_END)
        if first := next(((x, y) for x, y in lines if not lines_agree(x.counted, y.counted)), None):
            x, y = first
            name, in_b = f"{one}:{x.number or 'end'}", f"{other}:{y.number or 'end'}"
            yield Difference(
                topic="scripts",
                level=WARNING,
                name=name,
                a=x.text,
                b=y.text,
                name_in_b=in_b if in_b != name else "",
                remark="the first line that differs",
                is_judged=False,
            )


def code_lines(name: str, text: str) -> list[_Line]:
    is_python, lines = name.endswith(".py"), []
    for number, line in enumerate(text.split("\n"), 1):
        comment = _COMMENT.search(line, max(map(line.rfind, "\"'")) + 1)
        code = "" if line.lstrip().startswith("#") else line[: comment and comment.start()]
        code = code.rstrip("\\ \t")
        if code.strip() and not (is_python and _DOCSTRING.fullmatch(code)):
            counted = _without_bookkeeping(code, is_python)
            if not is_python:
                counted = _SHELL_OUTPUT.sub("", counted).strip()
            elif _WRITES.search(counted):
                counted = _LITERAL.sub("", counted)
            lines.append(_Line(number, counted, without_digests(code.strip())[:_SHOWN]))
    return lines if is_python else _without_labels(lines, text)


def _without_bookkeeping(code: str, is_python: bool) -> str:
    pieces, done = [], 0
    for match in _SETTING.finditer(code):
        name, value = match[1], match[3]
        # `out = layer(x)` is code; `--out runs/a`, `OUT=runs/a` and `out = "runs/a"` are places.
        is_given = name.startswith("--") or name.isupper() or value[-1] in "\"'"
        is_given = is_given or ("=" in match[2] and not is_python)
        is_given = is_given or (value.isdecimal() and name.lower().endswith("port"))
        if is_given and is_bookkeeping(name) and match.start() >= done:
            pieces.append(code[done : match.end(1)])
            done = match.end(3)
    return "".join(pieces) + code[done:]


def _without_labels(lines: list[_Line], script: str) -> list[_Line]:
    """Leaves out the value of a shell variable that only names the run or its folders."""
    used = _variables_in(script)
    for _ in range(_MOST_ROUNDS):
        counted = (line.counted for line in lines if not line.counted.startswith("echo "))
        labels = used - _variables_in("\n".join(counted))
        lines = [
            line._replace(counted=match[1])
            if (match := _ASSIGNMENT.fullmatch(line.counted)) and match[1] in labels
            else line
            for line in lines
        ]
    return [line for line in lines if line.counted]


def _variables_in(text: str) -> set[str]:
    return set(re.findall(r"\$\{?(\w+)", text))
