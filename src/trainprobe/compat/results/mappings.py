"""Reads the four mapping files that `compare` takes."""

from trainprobe.compat.config_section import section_of
from trainprobe.formats.msprobe.mappings import (
    Given,
    Mappings,
    Names,
    read_layers,
    read_names,
    read_rules,
)
from trainprobe.schema.errors import TrainprobeError

_SECTIONS = {"args": ".input", "outputs": ".output", "parameters": ".parameters"}
_API_KEYS = [
    f"{side}_{part}" for side in ("ms", "pt") for part in ("api", *_SECTIONS, "parameters_grad")
] + ["ms_output", "pt_output"]
_API_FORM = "Write a list of `- {ms_api: Functional.abs, pt_api: Torch.abs, ms_args: [0], pt_args: [0]}`."  # fmt: skip # noqa: E501


def read_mappings(data: Given, cell: Given, api: Given, layer: Given) -> Mappings:
    if data is True:
        raise TrainprobeError("data_mapping needs a file. Give its path.")
    mappings = Mappings()
    if data:
        mappings.items = read_names(data, "Write one `target item: reference item` on each line.")
    if cell:
        mappings.cells = read_names(cell, "Write one `fc2.Dense: fc2.Linear` on each line.")
    if api:
        mappings.apis, mappings.arguments = _apis(api)
    if layer:
        mappings.layers = read_layers(layer)
    return mappings


def _apis(given: Given) -> tuple[Names, dict[str, dict[str, str]]]:
    pairs, arguments = {}, dict[str, dict[str, str]]()
    for number, described in enumerate(read_rules(given, list, _API_FORM), 1):
        rule = section_of(described, _API_KEYS, f"{given}, entry {number}", _API_FORM)
        rule.require("ms_api", "pt_api")
        api = rule.text("ms_api")
        pairs[api], arguments[api] = rule.text("pt_api"), {}
        sections = {**_SECTIONS, "output": ".output", "parameters_grad": ""}
        for part, section in sections.items():
            ours, theirs = rule.texts(f"ms_{part}"), rule.texts(f"pt_{part}")
            if len(ours) != len(theirs):
                raise TrainprobeError(
                    f"{rule.source}: ms_{part} and pt_{part} differ in length. "
                    "List one of the reference's for each of the target's."
                )
            for left, right in zip(ours, theirs, strict=True):
                arguments[api][f"{section}.{left}"] = f"{section}.{right}"
    return Names(pairs, str(given)), arguments
