"""Lines of code, as people read them."""

import os
import re

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def without_site(text: str) -> str:
    """A path, or a text that starts with one, from the installed package's name on."""
    return _INSTALLED.sub("", text, count=1)


def location(file: str | None, line: int | None) -> str:
    """A library's file has its package, since many are called `functional.py` or `modeling.py`."""
    if not file:
        return ""
    inside = without_site(file)
    name = inside if inside != file else os.path.basename(file)
    return f"{name}:{line}"
