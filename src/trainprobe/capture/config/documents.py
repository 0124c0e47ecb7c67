"""Flattens YAML and JSON hyperparameters into dotted names. Nothing in them is constructed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli
import yaml

from trainprobe.schema.config import Settings
from trainprobe.schema.errors import TrainprobeError

_MAX_DEPTH, _MAX_VALUES, _MAX_CHARACTERS = 32, 50_000, 4_000_000  # with aliases expanded
_FORM = "Give YAML or JSON that maps names to values."
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WIDE_COLON = re.compile(r"(?m)^([ \t]*[\w.-]+)\uff1a[ \t]*")
_TYPED = str.maketrans("\u201c\u201d\u2018\u2019\xa0\u3000", "\"\"''  ")


def parse_document(text: str, path: Path) -> Settings:
    if path.suffix.lower() == ".toml":
        return flatten(_parse_toml(text, path), path)
    try:
        documents = [json.loads(text, parse_float=str, parse_int=str)]
    except (ValueError, RecursionError):
        documents = _parse_yaml(text, path)
    if not any(documents) or not all(isinstance(each, dict) for each in documents if each):
        raise TrainprobeError(f"{path} holds no names with values. {_FORM}")
    settings: Settings = {}
    for document in filter(None, documents):
        settings |= flatten(document, path)
    return settings


def flatten(document: dict[str, Any], source: object) -> Settings:
    """A list of plain values stays one setting."""
    values, characters = _MAX_VALUES, _MAX_CHARACTERS

    def leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
        nonlocal values, characters
        values -= 1
        characters -= len(name) + (len(value) if isinstance(value, str) else 0)
        if min(values, characters) < 0 or depth > _MAX_DEPTH:
            raise _too_large(source)
        if not isinstance(value, dict | list | tuple):
            yield name, "null" if value is None else str(value)
            return
        is_map = isinstance(value, dict)
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        inner = (leaves(f"{name}.{key}" if name else str(key), v, depth + 1) for key, v in items)
        found = [leaf for each in inner for leaf in each]
        if is_map or any(isinstance(item, dict | list | tuple) for _, item in items):
            yield from found
        else:
            yield name, " ".join(text for _, text in found)

    return dict(leaves("", document, 0))


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise TrainprobeError(f"{path} is not valid TOML: {error}. Correct it there.") from None


def _parse_yaml(text: str, path: Path) -> list[Any]:
    # Editors allow such comments in JSON; input methods make colons and quotes of their own.
    text = re.sub(r"(?m)^[ \t]*//.*", "", text).expandtabs(4).translate(_TYPED)
    documents: list[Any] = []
    nesting: list[tuple[list[Any], str | None]] = [(documents, None)]
    anchors: dict[str | None, Any] = {}
    try:
        for event in yaml.parse(_WIDE_COLON.sub(r"\1: ", text), _PARSER):
            if isinstance(event, yaml.CollectionStartEvent):
                nesting.append(([], event.anchor))
                if len(nesting) > _MAX_DEPTH:
                    raise _too_large(path)
                continue
            if isinstance(event, yaml.AliasEvent):
                value, anchor = anchors.get(event.anchor, f"*{event.anchor}"), None
            elif isinstance(event, yaml.ScalarEvent):
                value, anchor = event.value.strip(), event.anchor
            elif isinstance(event, yaml.CollectionEndEvent):
                items, anchor = nesting.pop()
                value = items if isinstance(event, yaml.SequenceEndEvent) else _paired(items, path)
            else:
                continue
            anchors[anchor] = value
            nesting[-1][0].append(value)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or "it holds a control character"
        raise TrainprobeError(f"{where}: {problem}. {_FORM}") from None
    return documents


def _paired(items: list[Any], path: Path) -> dict[str, Any]:
    """As loaders read it: the last of two equal names counts, and `<<` supplies defaults."""
    if not all(isinstance(key, str) for key in items[::2]):
        raise TrainprobeError(f"{path}: a list stands where a name should. {_FORM}")
    entries = dict(zip(items[::2], items[1::2], strict=True))
    bases = entries.pop("<<", [])
    room = _MAX_VALUES
    for base in bases if isinstance(bases, list) else [bases]:
        if isinstance(base, dict):
            entries = base | entries
            if (room := room - len(entries)) < 0:
                raise _too_large(path)
    return entries


def _too_large(source: object) -> TrainprobeError:
    return TrainprobeError(
        f"{source} has more than {_MAX_VALUES:,} values, {_MAX_CHARACTERS:,} characters or "
        f"{_MAX_DEPTH} levels. Is it the right file?"
    )
