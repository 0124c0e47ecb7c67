"""Replaces functions in their namespaces, and puts them back. Only this gives msprobe's names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_INHERITED = object()


class BasePatches(ABC):
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []

    @abstractmethod
    def _stand_in(self, owner: Any, attribute: str, around: Around) -> Any: ...

    def add(self, owner: Any, attribute: str, around: Around) -> None:
        stand_in = self._stand_in(owner, attribute, around)
        self._applied.append((owner, attribute, vars(owner).get(attribute, _INHERITED), stand_in))
        setattr(owner, attribute, stand_in)

    def remove(self) -> None:
        self._restore()
        self._applied = []

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For compilers and pickling, which know functions by their identity."""
        restored = self._restore()
        try:
            yield
        finally:
            for owner, attribute, stand_in in reversed(restored):
                setattr(owner, attribute, stand_in)

    def _restore(self) -> list[tuple[Any, str, Any]]:
        restored = []
        for owner, attribute, original, stand_in in reversed(self._applied):
            if vars(owner).get(attribute) is not stand_in:
                continue  # the script has put its own there since, which stays
            restored.append((owner, attribute, stand_in))
            if original is _INHERITED:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, original)
        return restored
