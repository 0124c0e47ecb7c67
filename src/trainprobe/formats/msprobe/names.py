"""Takes the names of a dump's entries apart."""

from msgspec import Struct

FORWARD, BACKWARD, GRADIENTS, SAVED = "forward", "backward", "parameters_grad", "debug"

_DIRECTIONS = {name: name for name in (FORWARD, BACKWARD, GRADIENTS, SAVED)}


class EntryName(Struct, frozen=True, gc=False):
    is_module: bool
    name: str  # `Tensor.__mul__`, a module's path, or a saved value's name
    direction: str
    number: str
    class_name: str = ""


def parse_name(text: str) -> EntryName:
    """A name of no known form is taken for a forward call."""
    before, _, last = text.rpartition(".")
    if text.startswith(("Module.", "Cell.")):
        number = last if last.isdecimal() else ""
        rest, _, direction = (before if number else text).rpartition(".")
        if direction in _DIRECTIONS and "." in rest:
            path, _, class_name = rest.partition(".")[2].rpartition(".")
            return EntryName(True, path, _DIRECTIONS[direction], number, class_name)
    name, _, number = before.rpartition(".")
    if last in _DIRECTIONS and last != GRADIENTS and name and number.isdecimal():
        return EntryName(False, name, _DIRECTIONS[last], number)
    return EntryName(False, text, FORWARD, "")
