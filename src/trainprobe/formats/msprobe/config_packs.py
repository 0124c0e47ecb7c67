"""Reads the packs of msprobe's configuration check, zipped or not. Nothing is unpacked."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from trainprobe.formats.guards import MAX_EXPANSION, MAX_NAME, expands_too_far, read_member
from trainprobe.formats.text import decode, encodable
from trainprobe.numerics.statistics import from_statistics
from trainprobe.schema.config import VERSION, Configuration, Draws, Sample
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.setting_names import VARIABLES
from trainprobe.store.config import MAX_BYTES, decode_config
from trainprobe.store.files import read_bounded
from trainprobe.store.redaction import redact_config

MAX_MEMBERS, MAX_PACK_BYTES = 100_000, 512_000_000
STATISTICS = ("max", "min", "mean", "norm")
RANDOM_FUNCTIONS = "the random functions that were patched"
_MAX_DEPTH = 32
# A pack that was unpacked and zipped again may have a folder around it.
_MEMBER = re.compile(
    r"(?:[^/]+/)??(?P<name>env|pip|hyperparameters/(?P<source>[^/.][^/]*)"
    r"|(?P<tensors>weights|dataset)/step(?P<call>\d{1,9})/rank(?P<rank>\d{1,9})/\w+\.json"
    r"|random/rank(?P<drawer>\d{1,9})\.json|trainprobe/rank(?P<own>\d{1,9})\.setup\.json)"
)
_PATTERNS = "env pip hyperparameters/* weights/*/*/* dataset/*/*/* random/* trainprobe/*".split()
_ZIP_ERRORS = (
    *(OSError, EOFError, RuntimeError, ValueError),  # RuntimeError: encrypted
    *(zipfile.BadZipFile, zlib.error),
)


def is_pack(path: Path) -> bool:
    """PyTorch's checkpoints are zip files too."""
    if path.is_dir():
        return any((path / name).is_file() for name in ("env", "pip"))
    try:
        if not path.is_file():
            return False
        with zipfile.ZipFile(path) as archive:
            return any(_match(name) for name in archive.namelist())
    except _ZIP_ERRORS:
        return False


def read_pack(path: Path) -> dict[int, Configuration]:
    """By rank. What a pack holds only once counts for every rank."""
    shared = Configuration(version=VERSION)
    ranks: dict[int, Configuration] = {}
    own: dict[int, Configuration] = {}
    for match, raw in members(path):
        where = f"{match['name']} in {path}"
        if match["own"]:
            own[int(match["own"])] = decode_config(raw, where)
            continue
        number = match["rank"] or match["drawer"]
        config = ranks.setdefault(int(number), Configuration(version=VERSION)) if number else shared
        try:
            _take(config, match, decode(raw, "backslashreplace"))
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise TrainprobeError(
                f"{where} is not as msprobe writes it ({error!s:.200}). Write the pack again."
            ) from None
    # In this order, the values that Megatron ended up with override those of the script.
    shared.hyperparameters = shared.hyperparameters and dict(sorted(shared.hyperparameters.items()))
    shared = redact_config(shared)
    ranks = {rank: redact_config(config) for rank, config in ranks.items()}
    for config in ranks.values():
        config.environment, config.packages = shared.environment, shared.packages
        config.hyperparameters = shared.hyperparameters
    return dict(sorted((ranks | own).items())) or {0: shared}


def members(path: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    """Those that belong to a pack. Others are never opened."""
    try:
        if path.is_dir():
            files = sorted(f for pattern in _PATTERNS for f in path.glob(pattern) if f.is_file())
            _check_sizes(path, [file.stat().st_size for file in files])
            for file in files:
                if match := _match(file.relative_to(path).as_posix()):
                    yield match, read_bounded(file, MAX_BYTES)
            return
        with zipfile.ZipFile(path) as archive:
            entries = [(m, entry) for entry in archive.infolist() if (m := _match(entry.filename))]
            _check_sizes(path, sizes := [entry.file_size for _, entry in entries])
            if expands_too_far(sum(sizes), path.stat().st_size):
                raise TrainprobeError(
                    f"{path} expands to over {MAX_EXPANSION} times its size. "
                    "If it is a pack, unzip it first."
                )
            for match, entry in entries:
                yield match, read_member(archive, entry, entry.file_size + 1)
    except _ZIP_ERRORS as error:
        raise TrainprobeError(
            f"cannot read the pack {path}: {error!s:.200}. Copy it again."
        ) from None


def _match(name: str) -> re.Match[str] | None:
    return _MEMBER.fullmatch(name.replace("\\", "/"))


def _check_sizes(path: Path, sizes: list[int]) -> None:
    if len(sizes) > MAX_MEMBERS or sum(sizes) > MAX_PACK_BYTES or max(sizes, default=0) > MAX_BYTES:
        raise TrainprobeError(
            f"{path} is past the limits of a pack: {MAX_MEMBERS:,} files, {MAX_BYTES:,} bytes in "
            f"one and {MAX_PACK_BYTES:,} in all. Remove its later steps."
        )


def _take(config: Configuration, match: re.Match[str], text: str) -> None:
    if match["name"] == "pip":
        lines = (line.strip().partition("=") for line in text.splitlines())
        config.packages = {
            re.sub(r"[_.]+", "-", name.strip()).lower(): version.strip("= ")
            for name, equals, version in lines
            if equals
        }
        return
    content = json.loads(text)
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    if match["name"] == "env":
        config.environment = {k: _text(v) for k, v in content.items() if k in VARIABLES}
    elif source := match["source"]:
        found = {_text(k): _text(v) for k, v in content.items()}
        config.hyperparameters = config.hyperparameters or {}
        config.hyperparameters[source] = found
    elif match["drawer"]:
        config.random_calls = msgspec.convert(content, dict[str, list[Draws]])
        config.random_calls_of = RANDOM_FUNCTIONS
    else:
        samples = [Sample(int(match["call"]), *leaf) for leaf in _statistics("", content, 0)]
        if match["tensors"] == "weights":
            config.weights = config.weights or []
            config.weights += samples
        else:
            config.batches = config.batches or []
            config.batches += samples


def _text(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return encodable(text)


def _statistics(name: str, value: Any, depth: int) -> Iterator[tuple[str, bytes]]:
    if depth > _MAX_DEPTH or len(name) > MAX_NAME:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep, or a name has no end")
    if not isinstance(value, dict):
        return
    if all(key in value and not isinstance(value[key], dict) for key in STATISTICS):
        high, low, mean, norm = (
            math.nan if value[k] is None else float(value[k]) for k in STATISTICS
        )
        yield _text(name), from_statistics(low, high, mean, norm)
        return
    for key, inner in value.items():
        yield from _statistics(f"{name}.{key}" if name else key, inner, depth + 1)
