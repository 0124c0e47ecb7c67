"""Paths as users give them."""

import os
from pathlib import Path


def user_path(given: str | os.PathLike[str]) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. pathlib would raise."""
    return Path(os.path.expanduser(given))
