"""Writes a configuration as a pack in msprobe's form, and in full beside msprobe's files."""

import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from trainprobe.analysis.config.samples import fingerprint_of
from trainprobe.compat.summaries import spread
from trainprobe.formats.msprobe.config_packs import STATISTICS, is_pack, members
from trainprobe.schema.config import Configuration, Sample, is_shell_script
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.store.atomic import atomic_output
from trainprobe.store.config import decode_config, encode_config
from trainprobe.store.files import make_folder
from trainprobe.store.redaction import redact_config

_PARSING_SECONDS = 60


def write_pack(path: Path, rank: int, config: Configuration, replaces_any: bool = False) -> None:
    """Replaces this rank's part, and keeps those of the job's other ranks."""
    with _locked(path.parent), atomic_output(path) as scratch:
        contents = {}
        if os.path.lexists(path) and not replaces_any:
            if path.is_dir() or not is_pack(path):
                raise TrainprobeError(f"{path} exists, and is not a pack. Choose another name.")
            for match, raw in members(path) if config.world_size > 1 else ():
                owner = int(match["rank"] or match["drawer"] or match["own"] or 0)
                if owner != rank and owner < config.world_size:
                    contents[match["name"]] = raw
        contents.update(_members(rank, redact_config(config)))
        with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, raw in sorted(contents.items()):
                archive.writestr(name, raw)


def add_script_settings(config: Configuration) -> None:
    """Adds the shell scripts' hyperparameters, which msprobe's own comparison reads from a pack.

    A child process parses them, since a parser that crashes or hangs must not end the training.
    """
    if not any(map(is_shell_script, config.scripts or ())):
        return
    try:
        child = subprocess.run(
            [sys.executable, "-m", "trainprobe.compat.config_check.parse_scripts"],
            input=encode_config(config),
            capture_output=True,
            timeout=_PARSING_SECONDS,
            check=True,
        )
        config.hyperparameters = decode_config(child.stdout, "the answer").hyperparameters
    except (OSError, subprocess.SubprocessError, TrainprobeError):
        warn("the shell scripts could not be parsed, so the pack holds only their text.")


def statistics_of(sample: Sample) -> dict[str, float] | None:
    if (found := fingerprint_of(sample)) is None:
        return None
    return dict(zip(STATISTICS, map(float, spread(found)), strict=True))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """All ranks write the one file. A rank that a missing lock loses is reported as missing."""
    descriptor = None
    with suppress(OSError, ImportError):
        import fcntl

        descriptor = os.open(make_folder(folder), os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked loader may hold the descriptor
            os.close(descriptor)


def _members(rank: int, config: Configuration) -> Iterator[tuple[str, bytes]]:
    yield f"trainprobe/rank{rank}.setup.json", encode_config(config)
    if rank == 0:
        yield "env", _json(config.environment or {})
        yield "pip", "".join(f"{k}={v}\n" for k, v in (config.packages or {}).items()).encode()
        sources = dict(config.hyperparameters or {})
        if dynamic := sources.pop("Megatron", None):
            yield "hyperparameters/hyperparameters_dynamic.json", _json(dynamic)
        if static := {k: v for each in reversed(sources.values()) for k, v in each.items()}:
            yield "hyperparameters/hyperparameters_static.json", _json(static)
    if config.random_calls is not None:
        yield f"random/rank{rank}.json", _json(msgspec.to_builtins(config.random_calls))
    files: dict[str, dict[str, Any]] = {}
    for sample in config.weights or ():
        if statistics := statistics_of(sample):
            name = f"weights/step{sample.call}/rank{rank}/weight.json"
            files.setdefault(name, {})[sample.name] = statistics
    for sample in config.batches or ():
        if statistics := statistics_of(sample):
            name = f"dataset/step{sample.call}/rank{rank}/dataset.json"
            inputs = files.setdefault(name, {"args": {}, "kwargs": {}})
            group, _, tag = dataset_tag(sample).partition(".")
            inputs[group][tag] = statistics
    yield from ((name, _json(content)) for name, content in files.items())


def dataset_tag(sample: Sample) -> str:
    """`args[0]` as `args.0`, and the keyword `labels` as `kwargs.labels`."""
    tag = sample.name.replace("[", ".").replace("]", "")
    return tag if tag.startswith(("args.", "kwargs.")) else f"kwargs.{tag}"


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=4).encode()
