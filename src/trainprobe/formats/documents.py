"""Reads YAML and JSON that people have typed, as nested lists and dictionaries of text."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError

_MAX_DEPTH = 32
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
    text = plain_characters(read_text(path, limit))
    text = re.sub(r"(?m)^ *//.*", "", text)  # editors allow such comments in JSON
    documents: list[Any] = []
    nesting: list[list[Any]] = [documents]
    try:
        # Events, not objects: nothing is constructed, and aliases cannot expand.
        for event in yaml.parse(text, _PARSER):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if isinstance(event, yaml.AliasEvent) or len(nesting) > _MAX_DEPTH:
                raise TrainprobeError(
                    f"{path}, line {line}: aliases and deep nesting are not read. {form} "
                    "Quote a name that begins with *."
                )
            if isinstance(event, yaml.CollectionStartEvent):
                nesting.append([])
            elif isinstance(event, yaml.ScalarEvent):
                nesting[-1].append(Text(event.value.strip()))
                nesting[-1][-1].line = line
                nesting[-1][-1].is_missing = not (event.value or event.style)
            elif isinstance(event, yaml.CollectionEndEvent):
                items = nesting.pop()
                is_list = isinstance(event, yaml.SequenceEndEvent)
                nesting[-1].append(items if is_list else _paired(items, path, form))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or "it holds a control character"
        raise TrainprobeError(
            f"{where}: {problem}. {form} Quote a name that begins with *."
        ) from None
    filled = [document for document in documents if document]
    if len(filled) > 1 and all(isinstance(document, dict) for document in filled):
        return _paired([x for d in filled for pair in d.items() for x in pair], path, form)
    return filled if len(filled) > 1 else next(iter(filled), None)


def _paired(items: list[Any], path: Path, form: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, Text):
            raise TrainprobeError(f"{path}: a list stands where a name should. {form}")
        if entries.setdefault(key, value) != value:
            raise TrainprobeError(
                f"{path}, line {key.line}: {key[:200]!r} is given twice. Keep one."
            )
    return entries
