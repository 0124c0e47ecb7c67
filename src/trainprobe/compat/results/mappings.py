"""The four mapping files. In each, the target is on the left and the reference on the right."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprobe.compat.results.settings import Settings
from trainprobe.formats.documents import read_document
from trainprobe.schema.errors import TrainprobeError

_MAX_BYTES = 64_000_000
_SECTIONS = {"args": ".input", "outputs": ".output", "parameters": ".parameters"}
_API_KEYS = [
    f"{side}_{part}" for side in ("ms", "pt") for part in ("api", *_SECTIONS, "parameters_grad")
] + ["ms_output", "pt_output"]
_API_FORM = "Write a list of `- {ms_api: Functional.abs, pt_api: Torch.abs, ms_args: [0], pt_args: [0]}`."  # fmt: skip # noqa: E501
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
            if idle := [name for name in names.pairs if name not in names.used]:
                more = f" and {len(idle) - 1:,} more" * (len(idle) > 1)
                notes.append(
                    f"{names.origin}: {idle[0]!r}{more} paired nothing. The target's names go on "
                    "the left and the reference's on the right"
                )
        return notes


def read_mappings(data: Given, cell: Given, api: Given, layer: Given) -> Mappings:
    if data is True:
        raise TrainprobeError("data_mapping needs a file. Give its path.")
    mappings = Mappings()
    if data:
        mappings.items = _flat(data, "Write one `target item: reference item` on each line.")
    if cell:
        mappings.cells = _flat(cell, "Write one `fc2.Dense: fc2.Linear` on each line.")
    if api:
        mappings.apis, mappings.arguments = _apis(api)
    if layer:
        mappings.layers = _layers(layer)
    return mappings


def _read(given: Given, kind: type, form: str) -> Any:
    if not isinstance(given, str | Path):
        return kind()
    document = read_document(Path(given).expanduser(), _MAX_BYTES, form)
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


def _flat(given: Given, form: str) -> Names:
    return Names(_pairs(given, _read(given, dict, form), form), str(given))


def _layers(given: Given) -> Names:
    pairs = {}
    for parent, children in _read(given, dict, _LAYER_FORM).items():
        if children and not isinstance(children, dict):
            line = getattr(parent, "line", 1)
            raise TrainprobeError(f"{given}, line {line}: no children follow. {_LAYER_FORM}")
        for child, other in _pairs(given, children or {}, _LAYER_FORM).items():
            pairs[f"{parent}.{child}"] = other
    return Names(pairs, str(given))


def _apis(given: Given) -> tuple[Names, dict[str, dict[str, str]]]:
    pairs, arguments = {}, dict[str, dict[str, str]]()
    for number, described in enumerate(_read(given, list, _API_FORM), 1):
        rule = Settings(described, _API_KEYS, f"{given}, entry {number}", _API_FORM)
        api = rule.text("ms_api")
        pairs[api], arguments[api] = rule.text("pt_api"), {}
        sections = {**_SECTIONS, "output": ".output", "parameters_grad": ""}
        for part, section in sections.items():
            ours, theirs = rule.texts(f"ms_{part}"), rule.texts(f"pt_{part}")
            if len(ours) != len(theirs):
                raise TrainprobeError(
                    f"{rule.origin}: ms_{part} and pt_{part} differ in length. "
                    "List one of the reference's for each of the target's."
                )
            for left, right in zip(ours, theirs, strict=True):
                arguments[api][f"{section}.{left}"] = f"{section}.{right}"
    return Names(pairs, str(given)), arguments
