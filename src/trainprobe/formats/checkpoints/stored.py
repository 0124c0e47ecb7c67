"""What every reader of checkpoints returns."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.guards import MAX_AXES, MAX_NAME
from trainprobe.formats.text import encodable
from trainprobe.formats.torch_archives import reading
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import TrainprobeError


class UncheckableError(Exception):
    """The files are whole, but this weight cannot be put together from them."""


@dataclass(frozen=True, eq=False)
class Weight:
    dtype: str
    shape: tuple[int, ...]
    source: Path
    read: Callable[[], NDArray[Any]]
    memory: Hashable = None  # equal for weights that were saved as one tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self) -> NDArray[Any]:
        with reading_weights(self.source):
            return self.read().reshape(self.shape)


@dataclass
class Checkpoint:
    path: Path
    format: str
    weights: dict[str, Weight] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # with the reason
    others: list[str] = field(default_factory=list)  # names of entries that are not tensors
    # Keys under which the file holds further dictionaries or lists, as in {"optimizer": {...}}.
    sections: set[str] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)  # training state
    unread_files: list[str] = field(default_factory=list)  # other weights in its folder
    # Weights whose copies on several ranks differ. It shows only once they have been loaded.
    conflicts: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, weight: Weight) -> None:
        if len(name) > MAX_NAME:
            raise ValueError(f"a weight's name has over {MAX_NAME:,} characters")
        name = encodable(name)
        if name in self.weights:
            raise TrainprobeError(
                f"{weight.source} holds {name!r}, which {self.weights[name].source} has already. "
                "Give one file, or a folder with the shards of one checkpoint."
            )
        if numpy_dtype(weight.dtype) is None:
            self.unreadable[name] = f"its dtype {weight.dtype} is not known"
        else:
            self.weights[name] = weight


def reading_weights(path: Path) -> AbstractContextManager[None]:
    return reading(path, "weights", "Copy or save the checkpoint again.")


def element_type(dtype: str) -> np.dtype[Any]:
    found = numpy_dtype(dtype)
    if found is None:
        raise ValueError(f"its dtype {dtype} is not known")
    return found


def checked_shape(numbers: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(numbers)
    if len(shape) > MAX_AXES or not all(type(n) is int and 0 <= n < 1 << 48 for n in shape):
        raise ValueError("a shape in it is damaged")
    return shape


def file_within(folder: Path, name: str) -> Path:
    """Links are followed, since Hugging Face's cache is made of them; names cannot lead out."""
    given = PureWindowsPath(name)  # splits at both kinds of slash
    if given.anchor or ".." in given.parts or not given.parts:
        raise ValueError(f"it names the file {name!r}, which is outside its folder")
    path = folder.joinpath(*given.parts)
    if not path.is_file():
        raise ValueError(f"it names the file {name!r}, which is missing")
    return path
