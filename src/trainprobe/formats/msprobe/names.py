"""Takes the names of a dump's entries apart."""

from typing import NamedTuple

FORWARD, BACKWARD, GRADIENTS, SAVED = "forward", "backward", "parameters_grad", "debug"

_DIRECTIONS = {name: name for name in (FORWARD, BACKWARD, GRADIENTS, SAVED)}


class EntryName(NamedTuple):
    is_module: bool
    name: str  # `Tensor.__mul__`, a module's path, or a saved value's name
    direction: str
    number: str
    class_name: str = ""


def parse_name(text: str) -> EntryName:
    """A name of no known form is taken for a forward call."""
    rest, _, last = text.rpartition(".")
    if text.startswith(("Module.", "Cell.")):
        number = last if last.isdecimal() else ""
        rest, _, direction = (rest if number else text).rpartition(".")
        if direction in _DIRECTIONS and "." in rest:
            path, _, class_name = rest.partition(".")[2].rpartition(".")
            return EntryName(True, path, _DIRECTIONS[direction], number, class_name)
    name, _, number = text.rpartition(".")[0].rpartition(".")
    if last in _DIRECTIONS and last != GRADIENTS and name and number.isdecimal():
        return EntryName(False, name, _DIRECTIONS[last], number)
    return EntryName(False, text, FORWARD, "")
