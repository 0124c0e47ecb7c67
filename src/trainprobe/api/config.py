"""The configuration comparison as a function of paths. The kind of input is detected."""

import os
from collections.abc import Callable
from pathlib import Path

from trainprobe.analysis.config.comparison import compare_configs
from trainprobe.analysis.config.start import add_start
from trainprobe.capture.config.files import SUFFIXES, add_file
from trainprobe.formats.msprobe.config_packs import is_pack, read_pack
from trainprobe.schema.config import VERSION, ConfigOutcome, Configuration
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store import layout, reader
from trainprobe.store.config import read_config
from trainprobe.store.redaction import redact_config

Progress = Callable[[int, int], None]
_KINDS = (
    "Give a run, a saved configuration, a pack of msprobe, a launch script, or YAML, JSON or TOML."
)


def diff_config(a: Path, b: Path, progress: Progress | None = None) -> ConfigOutcome:
    return compare_configs(open_configs(a, progress), open_configs(b, progress))


def holds_configs(path: Path) -> bool:
    return is_pack(path) or (path.is_dir() and bool(_listed(path, layout.config_files)))


def open_configs(path: Path, progress: Progress | None = None) -> dict[int, Configuration]:
    """By rank."""
    if not os.path.exists(path):
        raise TrainprobeError(f"{path} does not exist. {_KINDS}")
    if path.is_dir() and (configs := _from_folder(path, progress)) is not None:
        return configs
    if is_pack(path):
        return read_pack(path)
    if path.name.endswith(".setup.json"):
        return {0: read_config(path)}
    if path.suffix.lower() == ".zip":
        raise TrainprobeError(f"{path} is damaged, or is not a pack of msprobe. Copy it again.")
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        raise TrainprobeError(f"{path} holds no configuration. {_KINDS}")
    config = Configuration(version=VERSION)
    add_file(config, path)
    if config.scripts and not "".join(config.scripts.values()).strip():
        raise TrainprobeError(f"{path} is empty. {_KINDS}")
    return {0: redact_config(config)}


def _from_folder(folder: Path, progress: Progress | None) -> dict[int, Configuration] | None:
    configs = {
        rank: read_config(file) for rank, file in _listed(folder, layout.config_files).items()
    }
    if not _listed(folder, layout.rank_files):
        return configs or None
    run = reader.open_run(folder)
    for done, (rank, process) in enumerate(run.processes.items(), 1):
        if rank not in configs:
            gaps = ["it was recorded without its configuration"]
            configs[rank] = Configuration(version=VERSION, world_size=run.world_size, gaps=gaps)
        add_start(configs[rank], process.unread())
        if progress:
            progress(done, len(run.processes))
    return configs


def _listed(folder: Path, files_of: Callable[[Path], dict[int, Path]]) -> dict[int, Path]:
    try:
        return files_of(folder)
    except OSError as error:
        raise TrainprobeError(f"cannot open {folder}: {error.strerror}. Check the path.") from None
