"""msprobe's mapping files. In each, the target is on the left and the reference on the right."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprobe.formats.documents import read_document
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.names import abridged
from trainprobe.schema.paths import user_path

MAX_BYTES = 64_000_000
_LAYER_FORM = "Write `ParentClass: {target_child: reference_child}`."

Given = str | Path | bool | None  # True is the flag without a file


class Names:
    """A name is found in its own letter case, or else in any. Remembers which were of use."""

    def __init__(self, pairs: Mapping[str, str], origin: str = "") -> None:
        self.pairs, self.origin = dict(pairs), origin
        self._folded = {name.casefold(): name for name in pairs}
        self.used: set[str] = set()

    def find(self, name: str) -> str | None:
        """The name as the file spells it."""
        return name if name in self.pairs else self._folded.get(name.casefold())


@dataclass
class Mappings:
    """None where the option was not given."""

    items: Names | None = None
    cells: Names | None = None
    apis: Names | None = None
    layers: Names | None = None  # `Class.child` to the reference's child
    arguments: Mapping[str, dict[str, str]] | None = None  # of each mapped API, by item key

    @property
    def given(self) -> list[Names]:
        return [x for x in (self.items, self.cells, self.apis, self.layers) if x is not None]

    def unused(self) -> list[str]:
        notes = []
        for names in self.given:
            if idle := [repr(name) for name in names.pairs if name not in names.used]:
                notes.append(
                    f"{names.origin}: {abridged(idle)} paired nothing. The target's names go on "
                    "the left and the reference's on the right"
                )
        return notes


def read_rules(given: Given, kind: type, form: str) -> Any:
    if not isinstance(given, str | Path):
        return kind()
    document = read_document(user_path(given), MAX_BYTES, form)
    if kind is list and isinstance(document, dict):
        return [document]
    if not isinstance(document, kind) or not document:
        raise TrainprobeError(f"{given} holds no mapping of this kind. {form}")
    return document


def _pairs(given: Given, entries: dict[str, Any], form: str) -> dict[str, str]:
    for name, other in entries.items():
        if not isinstance(other, str) or not other or not name:
            line = getattr(name, "line", 1)
            raise TrainprobeError(f"{given}, line {line}: this is not a pair of names. {form}")
    return {str(name): str(other) for name, other in entries.items()}


def read_names(given: Given, form: str) -> Names:
    return Names(_pairs(given, read_rules(given, dict, form), form), str(given))


def read_layers(given: Given) -> Names:
    pairs = {}
    for parent, children in read_rules(given, dict, _LAYER_FORM).items():
        if children and not isinstance(children, dict):
            line = getattr(parent, "line", 1)
            raise TrainprobeError(f"{given}, line {line}: no children follow. {_LAYER_FORM}")
        for child, other in _pairs(given, children or {}, _LAYER_FORM).items():
            pairs[f"{parent}.{child}"] = other
    return Names(pairs, str(given))
