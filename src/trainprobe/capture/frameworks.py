"""Tells which framework a training uses, without importing one."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainprobe.schema.errors import TrainprobeError

TORCH, MINDSPORE = FRAMEWORKS = "torch", "mindspore"
_TITLES = {TORCH: "PyTorch", MINDSPORE: "MindSpore"}
_BUILT_ON_MINDSPORE = frozenset("mindspore mindformers mindcv mindnlp mindone mindyolo".split())
_NOT_CALLERS = ("trainprobe", "contextlib")
_MOST_FILES = 50

_chosen: list[str] = []


@contextmanager
def chosen(framework: str | None) -> Iterator[None]:
    """It then holds wherever no model says otherwise."""
    _chosen[:] = filter(None, [framework])
    try:
        yield
    finally:
        _chosen.clear()


def framework_of(*given: Any) -> str:
    """Of models and optimizers, or lists of them. Without any, the one that the process uses."""
    items = [x for each in given for x in (each if isinstance(each, list | tuple) else [each])]
    packages = {kind.__module__.partition(".")[0] for x in items for kind in type(x).__mro__}
    candidates = [name for name in FRAMEWORKS if name in packages] or _chosen or in_use()
    if len(candidates) > 1 and _named_by_caller() == {MINDSPORE}:
        return MINDSPORE
    return candidates[0]


def in_use() -> list[str]:
    """Those that have been imported; else the one that is installed, and PyTorch if both are."""
    if imported := [name for name in FRAMEWORKS if sys.modules.get(name) or name in _chosen]:
        return imported
    return [MINDSPORE if _is_installed(MINDSPORE) and not _is_installed(TORCH) else TORCH]


def require(framework: str) -> None:
    try:
        __import__(framework)
    except ImportError as error:
        raise TrainprobeError(
            f"this needs {_TITLES[framework]}, which cannot be imported ({error}). "
            f"Install it with `pip install {framework}`."
        ) from None


def imports_mindspore(target: str, is_module: bool, root: Path) -> bool:
    """Whether MindSpore is the first framework that a program, or its modules in `root`, import."""
    if is_module and target.partition(".")[0] in _BUILT_ON_MINDSPORE:
        return True
    for names in _imports_by_file(target, is_module, root):
        packages = {name.partition(".")[0] for name in names}
        if packages & {TORCH, *_BUILT_ON_MINDSPORE}:
            return bool(packages & _BUILT_ON_MINDSPORE)
    return False


def may_start_ranks(target: str, is_module: bool, root: Path) -> bool:
    """Whether a program, or its modules in `root`, import what starts workers or joins them."""
    names = (name for each in _imports_by_file(target, is_module, root) for name in each)
    return any({"multiprocessing", "distributed"}.intersection(name.split(".")) for name in names)


def _imports_by_file(target: str, is_module: bool, root: Path) -> Iterator[list[str]]:
    files = (
        _source_files(root, target) if is_module else [Path(target), Path(target, "__main__.py")]
    )
    for file in files:
        yield (names := list(_imported(file)))
        for name in names:
            for folder in root, file.parent:
                files += [f for f in _source_files(folder, name) if f not in files]
        del files[_MOST_FILES:]


def _source_files(root: Path, module: str) -> list[Path]:
    path = root.joinpath(*module.split("."))
    candidates = Path(f"{path}.py"), path / "__main__.py", path / "__init__.py"
    return [each for each in candidates if each.is_file()]


def _imported(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # running it will say what is wrong
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from filter(None, [node.module])
            yield from (f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names)


def _named_by_caller() -> set[str]:
    """The frameworks among the globals of the nearest code that is not trainprobe's."""
    frame = sys._getframe()
    while frame.f_back and _package(frame.f_globals.get("__name__")) in _NOT_CALLERS:
        frame = frame.f_back
    modules = (each for each in frame.f_globals.values() if type(each) is ModuleType)
    return {_package(each.__name__) for each in modules}.intersection(FRAMEWORKS)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    return sys.modules.get(package, True) is not None and bool(importlib.util.find_spec(package))
