"""SingleSave: keeps named values by step, rank and micro-step. A failure is only a warning."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from trainprobe.compat.summaries import spread
from trainprobe.formats.saved_values import CONFIGURATION, LEFT_OUT, code_points, file_name
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import write_text
from trainprobe.store.files import make_folder
from trainprobe.store.tensors import write_npy

_MAX_DEPTH = 32


class SingleSave:
    """One for each process. Making it again for the same folder keeps its step."""

    _current: ClassVar["SingleSave | None"] = None
    _folder: Path
    _step: int
    _saves: Counter[str]

    def __new__(cls, dump_path: str | os.PathLike[str], fmk: str = "pytorch") -> "SingleSave":
        if fmk not in ("pytorch", "mindspore"):
            raise TrainprobeError(f"SingleSave: fmk is {fmk!r}. Give 'pytorch' or 'mindspore'.")
        folder = user_path(dump_path).absolute()
        if SingleSave._current is None or SingleSave._current._folder != folder:
            self = SingleSave._current = super().__new__(cls)
            self._folder, self._step, self._saves = folder, 0, Counter()
        return SingleSave._current

    @classmethod
    def save(cls, data: Mapping[str, Any]) -> None:
        """Saving a key again within a step starts its next micro-step."""
        for self, key, value in cls._entries(data):
            self._saves[key] += 1
            self._write(key, value, self._saves[key] - 1)

    @classmethod
    def save_ex(cls, data: Mapping[str, Any], micro_batch: int | None = None) -> None:
        """For callers that know the micro-step. Saving it again replaces it."""
        for self, key, value in cls._entries(data):
            self._write(key, value, micro_batch)

    @classmethod
    def save_config(cls, data: Any) -> None:
        with _only_warning("the configuration"):
            _write_json(cls._made()._folder / CONFIGURATION, data)

    @classmethod
    def step(cls) -> None:
        with _only_warning("the step"):
            cls._made()._step += 1
            cls._made()._saves.clear()

    @staticmethod
    def _made() -> "SingleSave":
        if SingleSave._current is None:
            raise TrainprobeError("call SingleSave(dump_path) first")
        return SingleSave._current

    @classmethod
    def _entries(cls, data: Mapping[str, Any]) -> list[tuple["SingleSave", str, Any]]:
        with _only_warning("anything"):
            if not hasattr(data, "items"):
                raise TrainprobeError("give it a dictionary of names and values")
            return [(cls._made(), str(key), value) for key, value in data.items()]
        return []

    def _write(self, key: str, value: Any, micro_step: int | None) -> None:
        with _only_warning(repr(key)):
            name = file_name(key)
            own = ["data", name, f"step{self._step}", f"rank{_rank()}"]
            if micro_step is not None:
                own.append(f"micro_step{int(micro_step)}")
            # If the rest fails, the empty folder keeps a comparison from passing.
            folder = make_folder(self._folder, *own)
            for earlier in folder.iterdir():
                if earlier.name.startswith(f"{name}.") and earlier.suffix in (".npy", ".json"):
                    earlier.unlink()
            _write_json(folder / f"{name}.json", {"data": _write_leaves(folder, name, value, 0)})


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"SingleSave did not save {what}: {error}")


def _rank() -> int:
    """Asked at each save: scripts often make SingleSave before their process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    stated = (os.environ.get(name, "") for name in ("RANK", "RANK_ID", "MS_NODE_ID"))
    return next((int(text) for text in stated if text.isdecimal()), 0)


def _write_leaves(folder: Path, name: str, value: Any, depth: int) -> Any:
    """Returns the value's description, nested as it is."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it has more than {_MAX_DEPTH} levels")
    if value is None:
        return None
    if (array := _as_array(value)) is not None:
        write_npy(array, folder / f"{name}.npy")
        high, low, mean, norm = spread(decode(fingerprint_array(array)))
        return {"max": high, "min": low, "mean": mean, "norm": norm, "shape": list(array.shape)}
    if hasattr(value, "items"):
        return {
            str(key): _write_leaves(folder, f"{name}.{file_name(str(key))}", item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | np.ndarray):
        return [_write_leaves(folder, f"{name}.{i}", x, depth + 1) for i, x in enumerate(value)]
    warn(f"SingleSave keeps tensors, numbers and text, and left out a {type(value).__name__}")
    return {LEFT_OUT: type(value).__name__}


def _as_array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, str):
        return code_points(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach()
        # Gathering a distributed tensor would wait for ranks that may not be saving.
        tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.half:
            tensor = tensor.float()
        return np.asarray(tensor.numpy(force=True))
    if hasattr(value, "asnumpy"):
        is_bfloat = "bfloat" in str(value.dtype).lower()
        return np.asarray((value.float() if is_bfloat else value).asnumpy())
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, np.ndarray) or all(isinstance(x, int | float | np.generic) for x in items):
        array = np.asarray(value)
        return None if array.dtype.kind in "OSUMm" else array
    return None


def _write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=4, default=str))
