"""Reads a parallel layout from a file, a dictionary or a line such as `tensor=2,pipeline=2`."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from trainprobe.formats.documents import plain_characters, read_document
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.parallel import AXES, ParallelLayout
from trainprobe.schema.paths import user_path

GivenLayout = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 1_000_000
_SHORT = {"tp": "tensor", "dp": "data", "pp": "pipeline", "cp": "context", "ep": "expert"}
_KEYS = (*AXES, "expert", "order", "micro_batches", "batch_dim", "batch_offsets", "shards")
_FORM = "Write lines such as `tensor: 2` and `pipeline: 4`."


def read_layout(given: GivenLayout) -> ParallelLayout:
    origin, entries = "layout", given
    if isinstance(given, str) and "=" in plain_characters(given) and not os.path.exists(given):
        pairs = re.split(r"[,;\s]+(?=[\w-]+\s*=)", plain_characters(given).strip(" ,;"))
        entries = dict(pair.partition("=")[::2] for pair in pairs)
    elif isinstance(given, str | os.PathLike):
        origin = str(given)
        entries = read_document(user_path(given), _MAX_BYTES, _FORM)
    if not isinstance(entries, Mapping) or not entries:
        raise TrainprobeError(f"{origin} does not describe a layout. {_FORM}")
    fields: dict[str, Any] = {}
    for written, value in entries.items():
        key = str(written).strip().lower().replace("-", "_")
        key = _SHORT.get(key, key)
        if key not in _KEYS:
            near = get_close_matches(key, _KEYS, 1)
            remedy = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(_KEYS)}."
            raise TrainprobeError(f"{origin}: there is no key {str(written)[:80]!r}. {remedy}")
        if key in fields:
            raise TrainprobeError(f"{origin}: {key} is given twice. Keep one.")
        fields[key] = _field(key, value, f"{origin}: {key}")
    return ParallelLayout(**fields, origin=origin)


def _field(key: str, value: Any, where: str) -> Any:
    if key == "shards":
        if not isinstance(value, Mapping):
            raise TrainprobeError(f"{where} needs weights' patterns, each with its dimension.")
        return {str(pattern): _number(dim, -8, 8, where) for pattern, dim in value.items()}
    if key not in ("order", "batch_offsets"):
        return _number(value, *((0, 1) if key == "batch_dim" else (1, 10**7)), where)
    words = value if isinstance(value, list | tuple) else re.split(r"[-,\s]+", str(value).strip())
    if key == "batch_offsets":
        return tuple(_number(word, 0, 10**12, where) for word in words)
    named = [str(word).strip().lower() for word in words]
    # Megatron's orders also name expert parallelism, which lies within the data ranks.
    axes = [_SHORT.get(word, word) for word in named if word not in ("ep", "expert")]
    if not set(axes) <= set(AXES) or len(set(axes)) != len(axes):
        raise TrainprobeError(f"{where} must name each axis once, as in tp-dp-pp.")
    return tuple(dict.fromkeys([*axes, *AXES]))


def _number(value: Any, least: int, most: int, where: str) -> int:
    match = re.fullmatch(r"\s*([+-]?\d{1,13})(\.0*)?\s*", str(value))
    if not (match and least <= int(match[1]) <= most):
        raise TrainprobeError(
            f"{where} is {str(value)[:80]!r}. Give a whole number from {least} to {most:,}."
        )
    return int(match[1])
