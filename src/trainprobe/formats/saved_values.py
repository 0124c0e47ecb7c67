"""Values that a script saved by name: SingleSave's folders, and `run.save` in recorded runs."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.tensor_files import read_tensor
from trainprobe.formats.text import encodable, read_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.schema.records import Kind
from trainprobe.schema.run import Run

CONFIGURATION = "configurations.json"
LEFT_OUT = "trainprobe could not save"  # describes a value whose file is then missed
_MAX_JSON = 64_000_000
_PLACE = re.compile(r"step([0-9]{1,18})/rank([0-9]{0,9}|None)(?:/micro_step([0-9]{1,18}))?")
_UNSAFE = re.compile(r'[%/\\:*?"<>|\x00-\x1f\ud800-\udfff]|^[. ]|[. ]$')


class Slot(NamedTuple):
    step: int
    micro_step: int
    rank: int
    key: str
    item: str  # the path into a list or dictionary, as "0" or "policy.1"


@dataclass
class SavedValues:
    path: Path
    values: dict[Slot, Callable[[], NDArray[Any]]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    configuration: dict[str, Any] = field(default_factory=dict)
    run: Run | None = None  # in which they were saved
    numbers: dict[Slot, int] = field(default_factory=dict)  # of the tensors' values there


def file_name(key: str) -> str:
    """A key such as `actor/loss` is one name, and never a path."""
    escaped = _UNSAFE.sub(
        lambda match: "".join(f"%{b:02X}" for b in match[0].encode("utf-8", "replace")), key
    )
    return escaped or "%00"


def code_points(text: str) -> NDArray[np.uint32]:
    """Text is compared as its characters' numbers."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def is_single_save(location: str | os.PathLike[str]) -> bool:
    try:
        ranks = user_path(location).glob("data/*/step*/rank*")
        return any(not (rank / "dump.json").exists() for rank in ranks)  # that is a dump's
    except OSError:
        return False


def read_single_save(location: str | os.PathLike[str]) -> SavedValues:
    found = SavedValues(user_path(location))
    if not is_single_save(found.path):
        raise TrainprobeError(
            f"{found.path} has no data/KEY/step*/rank* folders. Give SingleSave's dump_path."
        )
    data = found.path / "data"
    for folder in sorted([*data.glob("*/step*/rank*"), *data.glob("*/step*/rank*/micro_step*")]):
        name, _, within = folder.relative_to(data).as_posix().partition("/")
        if place := _PLACE.fullmatch(within):
            step, rank, micro_step = (int(n) if n and n.isdigit() else 0 for n in place.groups())
            try:
                _read_place(folder, name, Slot(step, micro_step, rank, _text(name), ""), found)
            except OSError as error:
                found.problems.append(f"cannot read {folder}: {error.strerror}")
    if (found.path / CONFIGURATION).is_file():
        settings = _read_json(found.path / CONFIGURATION, found)
        found.configuration = settings if isinstance(settings, dict) else {}
    return found


def _text(name: str) -> str:
    return encodable(unquote(name))


def _read_place(folder: Path, name: str, slot: Slot, found: SavedValues) -> None:
    names = sorted(os.listdir(folder))
    files = [each for each in names if each.startswith(f"{name}.") and each.endswith(".npy")]
    for file in files:
        where = slot._replace(item=_text(file[len(name) + 1 : -4]))
        if where in found.values:
            found.problems.append(f"{folder} repeats a value that another folder holds")
        found.values[where] = partial(read_tensor, folder / file)
    if f"{name}.json" in names:
        listed = _read_json(folder / f"{name}.json", found)
        if listed is not None and (count := _count_tensors(listed)) != len(files):
            found.problems.append(f"{folder} has {len(files)} .npy files, and lists {count}")
    elif not files and not any(each.startswith("micro_step") for each in names):
        found.problems.append(f"{folder} holds no value")


def _read_json(path: Path, found: SavedValues) -> Any:
    try:
        return json.loads(read_text(path, _MAX_JSON))
    except (TrainprobeError, ValueError, RecursionError):
        found.problems.append(f"{path} cannot be read as JSON of up to {_MAX_JSON:,} bytes")
        return None


def _count_tensors(listed: Any) -> int:
    count, waiting = 0, [listed]
    while waiting:
        entry = waiting.pop()
        if isinstance(entry, dict) and (LEFT_OUT in entry or {"shape", "norm"} <= entry.keys()):
            count += 1
        elif isinstance(entry, dict | list):
            waiting += entry.values() if isinstance(entry, dict) else entry
    return count


def values_of_run(run: Run) -> SavedValues:
    """Saving a name again within a step starts its next micro-step."""
    found = SavedValues(run.path, run=run)
    step_of = lru_cache(maxsize=2)(run.step)

    def load(rank: int, number: int, value: int) -> NDArray[Any]:
        array = step_of(rank, number).tensor(value)
        if array is None:
            raise TrainprobeError(f"{run.path} has its fingerprint, but not its elements.")
        return array

    for rank, process in run.processes.items():
        for number in process.step_numbers:
            step, counts = process.step(number), Counter[str]()
            for index, call in enumerate(step.calls):
                signature = step.signature(index)
                if signature.kind != Kind.SAVED:
                    continue
                slot = Slot(number, counts[signature.name], rank, signature.name, "")
                counts[slot.key] += 1
                for path, value in zip(signature.inputs, call.inputs, strict=False):
                    where = slot._replace(item=_item(slot.key, path))
                    found.values[where] = partial(load, rank, number, value)
                    found.numbers[where] = value
                found.problems += _opaque(signature.arguments)
                scalars = signature.arguments | signature.saved_text
                for item, numbers in _numbers(slot.key, scalars).items():
                    found.values[slot._replace(item=item)] = partial(np.asarray, numbers)
            unseen = (note.text for note in step.notes if note.topic == "unseen")
            starts = tuple(f"a value of {name} " for name in counts)
            found.problems += [text for text in unseen if text.startswith(starts)]
    found.problems = list(dict.fromkeys(found.problems))
    return found


def _opaque(scalars: dict[str, Any]) -> list[str]:
    return [
        f"{path} is a {value['object']}, of which only the type was kept"
        for path, value in scalars.items()
        if isinstance(value, dict) and "object" in value
    ][:1]


def _item(key: str, path: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", path.removeprefix(key)).removeprefix(".")


def _numbers(key: str, scalars: dict[str, Any]) -> dict[str, Any]:
    """A list of plain numbers, as inference engines return tokens, counts as one tensor."""
    found: dict[str, Any] = {}
    outers = {path: re.sub(r"\[\d+\]$", "", path) for path in scalars}
    # Beside a None or a text, each number keeps its own place, as in SingleSave's files.
    mixed = {outers[path] for path, x in scalars.items() if not isinstance(x, int | float)}
    for path, number in scalars.items():
        if isinstance(number, str | dict):  # a dictionary describes bytes, an enum and the like
            found[_item(key, path)] = code_points(str(number))
        elif isinstance(number, int | float):
            if (outer := outers[path]) == path or outer in mixed:
                found[_item(key, path)] = number
            elif isinstance(numbers := found.setdefault(_item(key, outer), []), list):
                numbers.append(number)
    return found
