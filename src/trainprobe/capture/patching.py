"""Replaces an attribute of a module or a class, and restores it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Is given the original function, and the call's positional and keyword arguments.
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_INHERITED = object()
# Patches that were removed while another value lay on top of theirs.
_covered: list["Patch"] = []


class Patch:
    """Is in place once it is made. A value that the script sets afterwards is never overwritten."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._previous = vars(owner).get(name, _INHERITED)
        self.is_removed = self._is_lifted = False
        setattr(owner, name, value)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def lift(self) -> bool:
        """Restores the attribute until `put_back`. False if another value lies on top."""
        if self._is_lifted or vars(self._owner).get(self._name) is not self._value:
            return False
        self._forget_removed()
        if self._previous is _INHERITED:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._previous)
        self._is_lifted = True
        return True

    def put_back(self) -> None:
        if self._is_lifted and not self.is_removed:
            self._is_lifted = False
            setattr(self._owner, self._name, self._value)

    def remove(self) -> None:
        if not (self.is_removed or self._is_lifted or self.lift()):
            _covered.append(self)
        self.is_removed = True

    def _forget_removed(self) -> None:
        """Patches may be removed in any order: one beneath this one must not come back."""
        for patch in _covered:
            is_same = patch._owner is self._owner and patch._name == self._name
            if is_same and patch._value is self._previous:
                _covered.remove(patch)
                self._previous = patch._previous
                self._forget_removed()
                return


def wrap(owner: Any, name: str, around: Around) -> Patch:
    """Sends a function's calls through `around`.

    A reference that the script has kept, or wrapped in turn, calls the original after `remove`.
    """
    original = getattr(owner, name)

    # A plain function, since MindSpore's compiler follows `__wrapped__` only for those.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if patch is None or patch.is_removed:
            return original(*args, **kwargs)
        return around(original, args, kwargs)

    patch: Patch | None = None  # another thread may call the wrapper before it is known
    patch = Patch(owner, name, wrapper)
    return patch


class Patches:
    """Several patches that come and go together."""

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def add(self, patch: Patch) -> None:
        self._patches.append(patch)

    def remove(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For compilers and pickling, which know functions by their identity."""
        lifted = [patch for patch in reversed(self._patches) if patch.lift()]
        try:
            yield
        finally:
            for patch in reversed(lifted):
                patch.put_back()
