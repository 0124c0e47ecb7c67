"""Stand-ins for PyTorch's functions."""

import inspect
from types import MethodType
from typing import Any

import torch

from trainprobe.capture.patching import Around, Patch, Patches


class StandIn:
    """Equal to the function that it replaces, since tensor subclasses and modes look those up."""

    def __init__(self, owner: Any, attribute: str, around: Around) -> None:
        self.__wrapped__, self._around = getattr(owner, attribute), around
        stored = inspect.getattr_static(owner, attribute, None)
        is_method = isinstance(owner, type) and not isinstance(stored, staticmethod | classmethod)
        self._binds = is_method or (not isinstance(owner, type) and inspect.isfunction(stored))
        for name in ("__module__", "__doc__"):  # the class has its own
            vars(self)[name] = getattr(self.__wrapped__, name, None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a script has kept it, and now compiles it
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return MethodType(self, instance) if self._binds and instance is not None else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that has kept it is copied and saved with the original, and needs nothing of ours.
        return next, (iter([self.__wrapped__]),)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def stand_in(owner: Any, attribute: str, around: Around) -> Patch:
    return Patch(owner, attribute, StandIn(owner, attribute, around))


def lift_during(patches: Patches, owner: Any, attribute: str) -> None:
    """Takes all of `patches` off while this function runs."""

    def around(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if original.__name__ == "script" and len(args) < 3:
            # It looks for a class's names in its caller's frame.
            kwargs = {**kwargs, "_frames_up": kwargs.get("_frames_up", 0) + 2}
        with patches.lifted():
            return original(*args, **kwargs)

    patches.add(stand_in(owner, attribute, around))
