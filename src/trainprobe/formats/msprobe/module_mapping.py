"""A mapping file written for msprobe, as the pairs of modules that it stands for."""

from pathlib import Path

from trainprobe.formats.documents import read_document
from trainprobe.formats.mapping import FORM, ModuleMapping
from trainprobe.formats.msprobe import mappings
from trainprobe.formats.msprobe.names import parse_name
from trainprobe.formats.msprobe.renaming import Renaming
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import Run

_OF_ITEMS = (".forward", ".backward", ".parameters_grad")


def msprobe_mapping(path: Path, reference: Run, suspect: Run) -> ModuleMapping | None:
    """None if the file is in trainprobe's own form."""
    document = read_document(path, mappings.MAX_BYTES, FORM)
    rules = document if isinstance(document, list) else [document]
    if any(isinstance(rule, dict) and "ms_api" in map(str.lower, rule) for rule in rules):
        raise TrainprobeError(
            f"{path} maps APIs, and here calls are paired by their values. Leave it out, or give "
            "it to `trainprobe msprobe compare -am`."
        )
    if not isinstance(document, dict) or not document:
        return None
    if any(isinstance(value, dict) for value in document.values()):
        given = mappings.Mappings(layers=mappings.read_layers(path))
    elif all(any(part in name for part in _OF_ITEMS) for name in document):
        return _of_items(path)
    elif any(name.rpartition(".")[2][:1].isupper() and "*" not in name for name in document):
        given = mappings.Mappings(cells=mappings.read_names(path, FORM))
    else:
        return None
    ours = _classes(suspect)
    if given.cells and ours.keys() >= document.keys():  # attributes with capital letters
        return None
    names = (
        [f"Module.{p}.{c}.forward.0" for p, c in x.items()] for x in (ours, _classes(reference))
    )
    pairs = Renaming(given, *names).mapped_modules()
    if unused := given.unused():
        raise TrainprobeError(f"{unused[0]}; `trainprobe show RUN` lists them.")
    return ModuleMapping(pairs, str(path))


def _of_items(path: Path) -> ModuleMapping:
    pairs: dict[str, str] = {}
    for items in mappings.read_names(path, FORM).pairs.items():
        ours, theirs = (parse_name(_entry_of(item)) for item in items)
        if ours.is_module and theirs.is_module:
            if pairs.setdefault(ours.name, theirs.name) != theirs.name:
                raise TrainprobeError(
                    f"{path} gives {ours.name} two partners, and here whole modules are paired. "
                    "Keep one, or give the file to `trainprobe msprobe compare -dm`."
                )
    if not pairs:
        raise TrainprobeError(
            f"{path} maps no Cell or Module. Give it to `trainprobe msprobe compare -dm`."
        )
    return ModuleMapping(pairs, str(path))


def _entry_of(item: str) -> str:
    end = max(item.rfind(part) + len(part) if part in item else 0 for part in _OF_ITEMS)
    return item[:end]


def _classes(run: Run) -> dict[str, str]:
    """By path. Each stage of a pipeline has modules of its own."""
    classes: dict[str, str] = {}
    for process in run.processes.values():
        twin = process.unread()
        for number in twin.step_numbers[:1]:
            classes |= {m.path: m.class_name for m in twin.step(number).tables.modules if m.path}
    return classes
