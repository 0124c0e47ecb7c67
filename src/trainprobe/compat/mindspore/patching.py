"""Stand-ins for MindSpore's functions."""

import functools
from typing import Any

from trainprobe.compat.dumping.patching import Around, BasePatches


class Patches(BasePatches):
    def __init__(self) -> None:
        super().__init__()
        self._round = 0

    def remove(self) -> None:
        """A stand-in that a script has kept, or wrapped in turn, only passes calls on from now."""
        super().remove()
        self._round += 1

    def _stand_in(self, owner: Any, attribute: str, around: Around) -> Any:
        original, own_round = getattr(owner, attribute), self._round

        # A plain function, since MindSpore's compiler follows `__wrapped__` only for those.
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if self._round == own_round:
                return around(original, args, kwargs)
            return original(*args, **kwargs)

        return stand_in
