"""Acts when the script imports a module, without importing anything for it."""

import builtins
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trainprobe.capture.patching import wrap


class _Finder:
    """Finds nothing itself: the module keeps its usual spec and loader."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != self._name:  # some loaders serve many modules
                execute(module)
                return
            loader.exec_module = execute
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action(sys.modules.get(self._name, module))

        loader.exec_module = exec_module


@contextmanager
def after_import(name: str, action: Callable[[Any], object]) -> Iterator[None]:
    """Calls `action` with the module as soon as it has been imported, which may be now."""
    if module := sys.modules.get(name):
        action(module)
        yield
        return
    sys.meta_path.insert(0, finder := _Finder(name, action))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def on_main_thread(name: str, action: Callable[[], object]) -> Iterator[None]:
    """Calls `action` now, or else when the main thread imports the package `name` too."""
    if is_main_thread():
        action()
        yield
        return
    pending = [action]

    def around(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = original(*args, **kwargs)
        module = args[0] if args else kwargs["name"]
        if pending and module.partition(".")[0] == name and is_main_thread():
            pending.pop()()
        return result

    with wrap(builtins, "__import__", around):
        yield
