"""The tensors of a torch.save file, however deep they lie, by dotted path."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from trainprobe.formats.checkpoints.stored import Checkpoint, Weight, checked_shape
from trainprobe.formats.pickles import Inert, PickledTensor
from trainprobe.formats.text import encodable
from trainprobe.formats.torch_archives import MAX_REPEATED, TorchArchive, repeated_bytes

_MAX_DEPTH = 200
# Beyond one for each byte: a pickle can share one list so often that a walk never ends.
_FREE_ENTRIES = 500_000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")  # of a model that was saved whole
_CONTAINERS = (dict, list, tuple, Inert)


def read_torch(path: Path, checkpoint: Checkpoint) -> None:
    archive = TorchArchive(path)
    add_tensors(archive, archive.contents, checkpoint)
    if isinstance(archive.contents, dict):
        nested = (k for k, x in archive.contents.items() if not isinstance(x, PickledTensor))
        checkpoint.sections.update(key for key in nested if isinstance(key, str))


def add_tensors(archive: TorchArchive, root: Any, checkpoint: Checkpoint) -> None:
    inside: set[int] = set()
    entries, repeated = _FREE_ENTRIES + archive.description_bytes, 0

    def walk(name: str, value: Any) -> None:
        nonlocal entries, repeated
        entries -= (
            1 + len(name) // 64 + (len(value) if isinstance(value, dict | list | tuple) else 0)
        )
        if entries < 0 or len(inside) > _MAX_DEPTH:
            raise ValueError(
                f"its entries repeat beyond all measure, or lie over {_MAX_DEPTH} deep"
            )
        if isinstance(value, PickledTensor):
            if (repeated := repeated + repeated_bytes(value)) > MAX_REPEATED:
                raise ValueError(f"its tensors repeat elements to over {MAX_REPEATED >> 30} GiB")
            shape, read = checked_shape(value.shape), partial(archive.load, value)
            memory = (archive.path, *value[:5])
            checkpoint.add(name or "tensor", Weight(value.dtype, shape, archive.path, read, memory))
        elif isinstance(value, Inert) and _is_array(value):
            checkpoint.unreadable[name or "tensor"] = f"it is not a dense tensor ({value.origin})"
        elif id(value) not in inside:
            checkpoint.others.append(name)
            inside.add(id(value))
            for key, child in _children(value):
                if isinstance(child, _CONTAINERS):
                    part = encodable(str(key))
                    walk(f"{name}.{part}" if name and part else name or part, child)
            inside.remove(id(value))

    walk("", root)


def _is_array(value: Inert) -> bool:
    module, _, name = value.origin.rpartition(".")
    return name.startswith("_rebuild") or name.endswith("Tensor") or (
        module.startswith("numpy") and name in ("_reconstruct", "_frombuffer")
    )  # fmt: skip


def _children(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, Inert):
        state = value.state
        if isinstance(state, dict) and "_parameters" in state:
            return [("", state.get(part)) for part in _MODULE_PARTS]
        return [("", value.arguments), ("", value.entries), ("", state)]
    if isinstance(value, dict):
        return (
            (key if isinstance(key, str | int) else index, child)
            for index, (key, child) in enumerate(value.items())
        )
    return enumerate(value) if isinstance(value, list | tuple) else ()
