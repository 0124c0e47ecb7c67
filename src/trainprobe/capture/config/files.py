"""Adds scripts, files of hyperparameters and the command line to a configuration."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainprobe.capture.config import host
from trainprobe.capture.nested import storable_text
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.formats.arguments import parse_arguments
from trainprobe.formats.text import read_text
from trainprobe.schema.config import (
    KEPT_FILE,
    OWN_FOLDER,
    POSITIONAL,
    TEXT_SUFFIXES,
    VERSION,
    Configuration,
    Settings,
    is_shell_script,
)
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.setting_names import is_bookkeeping
from trainprobe.store.redaction.credentials import is_secret

MAX_FILE_BYTES = 1_000_000
_MAX_FOUND_BYTES = 128_000  # of a file that nobody asked for: the training waits meanwhile
_DOCUMENTS = (".yaml", ".yml", ".json", ".toml")
SUFFIXES = (*_DOCUMENTS, *TEXT_SUFFIXES, ".sh", ".bash", ".slurm", ".sbatch")
_NAMES_A_CONFIGURATION = re.compile(r"(?i)conf|cfg|deepspeed|yaml|args|params|recipe|opt|^c$")


def static_config(paths: Iterable[Path]) -> Configuration:
    """What can be known from outside the training: packages, environment and files."""
    config = Configuration(
        version=VERSION, packages=host.packages(), environment=host.environment()
    )
    for path in paths:
        add_file(config, path)
    return config


def add_file(config: Configuration, path: Path, limit: int = MAX_FILE_BYTES) -> None:
    """YAML, JSON and TOML are kept as their values, and any other file as text."""
    text = read_text(path, limit, "backslashreplace")
    if "\0" in text:
        raise TrainprobeError(f"{path} is not text. Give a script, or a YAML, JSON or TOML file.")
    name, kind = storable_text(path.name), path.suffix.lower()
    if kind in _DOCUMENTS:
        from trainprobe.formats.hyperparameters import parse_document  # PyYAML is slow to load

        add_settings(config, name, parse_document(text, path))
        return
    if is_shell_script(name):  # it is parsed when it is compared; this keeps its precedence
        add_settings(config, name, {})
    scripts = config.scripts = config.scripts or {}
    scripts[_unused(name, scripts)] = text


def add_settings(config: Configuration, source: str, settings: Settings) -> None:
    sources = config.hyperparameters = config.hyperparameters or {}
    sources[_unused(source, sources)] = {
        storable_text(name): storable_text(value) for name, value in settings.items()
    }


def add_program(config: Configuration, output: Path, directory: Path) -> None:
    """This process's arguments, the configurations that they name, and its main script."""
    is_notebook = "ipykernel" in "".join(sys.argv[:1])
    settings = parse_arguments([] if is_notebook else [str(word) for word in sys.argv[1:]])
    files = []
    for name, value in settings.items():
        path = Path(os.path.abspath(directory / value))
        if _is_configuration(name, path, len(settings)) and os.path.isfile(path):
            files.append(path)
            settings[name] = KEPT_FILE
        elif path != directory and (path == output or path in output.parents):
            # `--seed 1` may well record into the folder `1`.
            if name.startswith(POSITIONAL) or os.sep in value:
                settings[name] = OWN_FOLDER
    add_settings(config, "command line", settings)
    main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    if main.endswith(".py") and "-packages" not in main:
        files.append(directory / main)
    for path in files:
        try:
            add_file(config, path, _MAX_FOUND_BYTES)
        except TrainprobeError as error:
            config.gaps.append(storable_text(str(error).partition(". ")[0]))


def add_megatron_arguments(config: Configuration) -> None:
    """With its defaults filled in, which the command line does not show."""
    for module in "megatron.training.global_vars", "megatron.global_vars":
        if (arguments := getattr(sys.modules.get(module), "_GLOBAL_ARGS", None)) is not None:
            plain = bool, int, float, str, list, tuple, type(None)
            found = {k: str(v) for k, v in vars(arguments).items() if isinstance(v, plain)}
            add_settings(config, "Megatron", found)
            return


def _is_configuration(name: str, path: Path, arguments: int) -> bool:
    """JSON is also how data and results are stored, and those are not to be kept."""
    kind = path.suffix.lower()
    if kind not in _DOCUMENTS + TEXT_SUFFIXES or is_bookkeeping(name) or is_secret(name):
        return False
    if name.startswith(POSITIONAL):
        return kind != ".json" or arguments == 1
    return kind != ".json" or bool(_NAMES_A_CONFIGURATION.search(name))


def _unused(name: str, taken: "dict[str, str] | dict[str, Settings]") -> str:
    return f"{name} ({len(taken) + 1})" if name in taken else name


@contextmanager
def noting_failure(config: Configuration, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        pass_on_if_from_handler(error)
        config.gaps.append(f"reading its {part.replace('_', ' ')} raised {type(error).__name__}")


_start: list[Path] = []


@contextmanager
def started_in(directory: Path | None) -> Iterator[None]:
    """For a recording that begins after the script may have changed its directory."""
    _start[:] = filter(None, [directory])
    try:
        yield
    finally:
        _start.clear()


def working_directory() -> Path:
    try:
        return _start[0] if _start else Path.cwd()
    except OSError:  # it has been removed
        return Path(os.sep)
