"""A process that may never train makes its files only once it has something to store."""

from collections.abc import Callable
from typing import Protocol


class NotClaimedError(Exception):
    """This process is not to store anything. Whatever was to be said of that has been said."""


class Claim(Protocol):
    def hold(self, create: Callable[[], object], is_update: bool) -> None:
        """Raises NotClaimedError, or else has called `create`, this time or before.

        `is_update` tells that an optimizer is stepping.
        """
