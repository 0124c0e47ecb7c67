"""Lists of names as people read them."""

import re
from collections.abc import Sequence


def natural_order(name: str) -> str:
    """A key under which `layer9` comes before `layer10`."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def abridged(names: Sequence[str], shown: int = 1) -> str:
    """The first few, as in "a, b and 3 more"."""
    return ", ".join(names[:shown]) + f" and {len(names) - shown:,} more" * (len(names) > shown)
