"""Takes the names of a dump's entries apart."""

import re
from typing import NamedTuple

FORWARD, BACKWARD, GRADIENTS, SAVED = "forward", "backward", "parameters_grad", "debug"

_MODULE = re.compile(
    r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(?:\.(\d+))?"
)
_CALL = re.compile(r"(.+)\.(\d+)\.(forward|backward|debug)")


class EntryName(NamedTuple):
    is_module: bool
    name: str  # `Tensor.__mul__`, a module's path, or a saved value's name
    direction: str
    number: str
    class_name: str = ""


def parse_name(text: str) -> EntryName:
    """A name of no known form is taken for a forward call."""
    if text.startswith(("Module.", "Cell.")) and (match := _MODULE.fullmatch(text)):
        return EntryName(True, match[1] or "", match[3], match[4] or "", match[2])
    if match := _CALL.fullmatch(text):
        return EntryName(False, match[1], match[3], match[2])
    return EntryName(False, text, FORWARD, "")
