"""Flattens YAML and JSON hyperparameters into dotted names. Nothing in them is constructed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli

from trainprobe.formats.documents import MAX_DEPTH, MAX_VALUES, parse_yaml
from trainprobe.schema.config import Settings
from trainprobe.schema.errors import TrainprobeError

_MAX_CHARACTERS = 4_000_000  # with aliases expanded
_FORM = "Give YAML or JSON that maps names to values."
_WIDE_COLON = re.compile(r"(?m)^([ \t]*[\w.-]+)\uff1a[ \t]*")
_TYPED = str.maketrans("\u201c\u201d\u2018\u2019\xa0\u3000", "\"\"''  ")


def parse_document(text: str, path: Path) -> Settings:
    if path.suffix.lower() == ".toml":
        return flatten(_parse_toml(text, path), path)
    try:
        documents = [json.loads(text, parse_float=str, parse_int=str)]
    except (ValueError, RecursionError):
        # Input methods make colons and quotes of their own. Other characters must stay.
        text = _WIDE_COLON.sub(r"\1: ", text.expandtabs(4).translate(_TYPED))
        documents = parse_yaml(text, path, _FORM, as_loaders=True)
    if not any(documents) or not all(isinstance(each, dict) for each in documents if each):
        raise TrainprobeError(f"{path} holds no names with values. {_FORM}")
    settings: Settings = {}
    for document in filter(None, documents):
        settings |= flatten(document, path)
    return settings


def flatten(document: dict[str, Any], source: object) -> Settings:
    """A list of plain values stays one setting."""
    values, characters = MAX_VALUES, _MAX_CHARACTERS

    def leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
        nonlocal values, characters
        values -= 1
        characters -= len(name) + (len(value) if isinstance(value, str) else 0)
        if min(values, characters) < 0 or depth > MAX_DEPTH:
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


def _too_large(source: object) -> TrainprobeError:
    return TrainprobeError(
        f"{source} has more than {MAX_VALUES:,} values, {_MAX_CHARACTERS:,} characters or "
        f"{MAX_DEPTH} levels. Is it the right file?"
    )
