"""Lists the values that a shell script gives to names, so that they can be hidden in its text.

This runs in the training, where no parser does. It looks only at neighbouring words, and lists
too much rather than too little.
"""

import re
from collections.abc import Iterator
from itertools import takewhile

from trainprobe.store.redaction.credentials import is_secret
from trainprobe.store.redaction.words import names_text

_TOKEN = re.compile(
    r"""#[^\n]*|(?P<end>[\n;|&])|(?P<word>(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|[^\s;|&()"'\\])+)""",
    re.DOTALL,
)
_QUOTED = re.compile(r"""\\(.)|"((?:\\.|[^"\\])*)"|'([^']*)'""", re.DOTALL)
_FLAG = re.compile(r"--?[^\W\d]")
_ASSIGNMENT = re.compile(r"[-+]{0,2}([^\W\d][\w.@/-]*)\+?=(.*)", re.DOTALL)
_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^{}]*)\}")
_VARIABLE = re.compile(r"\$\{?(\w+)[^$}\s/]{0,200}?\}|\$(\w+)")
_HOLDS_SETTINGS = re.compile(r"(^|\s)(--?[^\W\d]|[\w.+]{1,100}=)")
_DEEPEST = 3  # quotes within quotes


def named_values(script: str) -> Iterator[tuple[str, str]]:
    """Yields names with values, also those that reach a name through variables."""
    pairs = _pairs(script.replace("\\\n", " "), _DEEPEST)
    given = dict.fromkeys([*pairs, *_DEFAULT.findall(script)])
    assigned: dict[str, list[str]] = {}
    for name, value in given:
        assigned.setdefault(name, []).append(value)
    followed: set[tuple[str, bool, bool]] = set()
    for name, value in given:
        kind = is_secret(name), names_text(name)
        # A variable's own words may be anything, until a flag says what they are for.
        waiting = [value] if any(kind) or not name.isupper() else []
        while waiting:
            if "$" not in (value := waiting.pop()):
                if any(kind) or not _HOLDS_SETTINGS.search(value):
                    yield name, value
            elif not _VARIABLE.sub("", value).strip():
                for variable in map("".join, _VARIABLE.findall(value)):
                    if (variable, *kind) not in followed:
                        followed.add((variable, *kind))
                        waiting += assigned.get(variable, ())
            elif kind[0] and not _VARIABLE.search(value):
                yield name, value


def _pairs(text: str, depth: int) -> Iterator[tuple[str, str]]:
    for words in _commands(text):
        for at, word in enumerate(words):
            if match := _ASSIGNMENT.fullmatch(word):
                yield match[1], (word := match[2])
            elif _FLAG.match(word) and len(word.split()) == 1:
                name = word.lstrip("-")
                values = list(takewhile(_is_value, words[at + 1 : at + 100]))
                yield from ((name, value) for value in values[:1])
                if len(values) > 1 and (is_secret(name) or names_text(name)):
                    yield name, " ".join(values)
            elif at and words[0] not in ("echo", "printf") and not _FLAG.match(words[at - 1]):
                yield "", word
            if depth and _HOLDS_SETTINGS.search(word):
                yield from _pairs(word, depth - 1)


def _is_value(word: str) -> bool:
    return not _FLAG.match(word) and not word.startswith((">", "2>"))


def _commands(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        if token["word"]:
            words.append(_QUOTED.sub(lambda m: m[1] or m[2] or m[3] or "", token["word"]))
        elif token["end"] and words:
            yield words
            words = []
