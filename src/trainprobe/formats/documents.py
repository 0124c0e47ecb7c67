"""Reads YAML and JSON that people have typed, as nested lists and dictionaries of text."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError

MAX_DEPTH, MAX_VALUES = 32, 50_000  # values: with aliases expanded
_STARS = "Quote a name that begins with *."
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")


class Text(str):
    """A scalar that knows its line."""

    line = 1
    is_missing = False  # nothing stands there, not even quotes


def plain_characters(text: str) -> str:
    """Input methods and word processors make colons, spaces and quotes of their own."""
    return unicodedata.normalize("NFKC", text).expandtabs(4).translate(_QUOTES)


def read_document(path: Path, limit: int, form: str) -> Any:
    """Every scalar stays text, so that `0` and `no` can be names. `form` is the remedy to give."""
    documents = parse_yaml(plain_characters(read_text(path, limit)), path, f"{form} {_STARS}")
    filled = [document for document in documents if document]
    if len(filled) > 1 and all(isinstance(document, dict) for document in filled):
        return _paired([x for d in filled for pair in d.items() for x in pair], path)
    return filled if len(filled) > 1 else next(iter(filled), None)


def parse_yaml(text: str, path: Path, form: str, as_loaders: bool = False) -> list[Any]:
    """Returns the documents in `text`. Nothing is constructed, and aliases are shared, not copied.

    `as_loaders` reads a training's file as its loader did: aliases and `<<` are followed, and the
    last of two equal names counts. Otherwise aliases and contradicting names are errors.
    """
    text = re.sub(r"(?m)^ *//.*", "", text)  # editors allow such comments in JSON
    documents: list[Any] = []
    nesting: list[tuple[list[Any], str | None]] = [(documents, None)]
    anchors: dict[str | None, Any] = {}
    pair = _merged if as_loaders else _paired
    try:
        for event in yaml.parse(text, _PARSER):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if isinstance(event, yaml.CollectionStartEvent):
                nesting.append(([], event.anchor))
                if len(nesting) > MAX_DEPTH:
                    raise TrainprobeError(
                        f"{path}, line {line}: nesting of over {MAX_DEPTH} levels is not read. "
                        "Is it the right file?"
                    )
                continue
            if isinstance(event, yaml.AliasEvent):
                if not as_loaders:
                    raise TrainprobeError(f"{path}, line {line}: aliases are not read. {form}")
                value, anchor = anchors.get(event.anchor, Text(f"*{event.anchor}")), None
            elif isinstance(event, yaml.ScalarEvent):
                value, anchor = Text(event.value.strip()), event.anchor
                value.line, value.is_missing = line, not (event.value or event.style)
            elif isinstance(event, yaml.CollectionEndEvent):
                value, anchor = nesting.pop()
                if isinstance(event, yaml.MappingEndEvent):
                    if not all(isinstance(key, Text) for key in value[::2]):
                        raise TrainprobeError(f"{path}: a list stands where a name should. {form}")
                    value = pair(value, path)
            else:
                continue
            anchors[anchor] = value
            nesting[-1][0].append(value)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or "it holds a control character"
        raise TrainprobeError(f"{where}: {problem}. {form}") from None
    return documents


def _merged(items: list[Any], path: Path) -> dict[str, Any]:
    entries = dict(zip(items[::2], items[1::2], strict=True))
    bases, room = entries.pop("<<", []), MAX_VALUES
    for base in bases if isinstance(bases, list) else [bases]:
        if isinstance(base, dict):
            entries = base | entries
            if (room := room - len(entries)) < 0:
                raise TrainprobeError(
                    f"{path} has more than {MAX_VALUES:,} values. Is it the right file?"
                )
    return entries


def _paired(items: list[Any], path: Path) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if entries.setdefault(key, value) != value:
            raise TrainprobeError(
                f"{path}, line {key.line}: {key[:200]!r} is given twice. Keep one."
            )
    return entries
