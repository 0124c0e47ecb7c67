"""Reads what a program imports from its source, before it runs."""

import ast
from collections.abc import Iterator
from pathlib import Path

from trainprobe.capture.frameworks import FRAMEWORKS, Framework

_MOST_FILES = 50
_STARTERS = frozenset(
    "multiprocessing distributed subprocess ray lightning pytorch_lightning lightning_fabric "
    "accelerate".split()
)


def first_framework(target: str, is_module: bool, root: Path) -> Framework | None:
    """The first that a program, or its modules in `root`, import.

    Of two in one file it is the later in the registry: a port imports PyTorch for its weights.
    """
    if is_module and (own := _framework_among([target])):
        return own
    by_file = map(_framework_among, _imports_by_file(target, is_module, root))
    return next(filter(None, by_file), None)


def _framework_among(modules: list[str]) -> Framework | None:
    packages = {name.partition(".")[0] for name in modules}
    found = [each for each in FRAMEWORKS.values() if packages & {each.name, *each.built_on}]
    return found[-1] if found else None


def may_start_ranks(target: str, is_module: bool, root: Path) -> bool:
    """Whether a program, or its modules in `root`, import what starts workers or joins them."""
    names = (name for each in _imports_by_file(target, is_module, root) for name in each)
    return any(_STARTERS.intersection(name.split(".")) for name in names)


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
