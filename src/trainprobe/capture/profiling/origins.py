"""Whose code a frame is, by its file as the profiler spells it: less a folder of sys.path."""

import os
import re
import sys
from enum import Enum
from functools import cache

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_STANDARD = os.path.dirname(os.__file__)
_NO_FILE = "<frozen ", "<string>"  # the second is in named tuples and dataclasses
_GENERATED = re.compile(r"^<eval_with_key>|(?:^|/)c[a-z2-7]{51}\.py$")  # by FX and by Inductor


class Origin(Enum):
    TRAINPROBE = 0
    PYTHON = 1
    TORCH = 2
    OTHER = 3


@cache
def origin_of(file: str) -> Origin:
    file = file.replace("\\", "/")
    _, package, inside = f"/{file}".rpartition("/trainprobe/")
    is_command = file.rpartition("/")[2] == "trainprobe"
    if is_command or (package and os.path.isfile(os.path.join(_PACKAGE, inside))):
        return Origin.TRAINPROBE
    top = file.partition("/")[0].removesuffix(".py")
    if top == "torch" or _GENERATED.search(file):
        return Origin.TORCH
    # A script may be named like one of Python's modules.
    loaded = str(getattr(sys.modules.get(top), "__file__", ""))
    is_standard = top in sys.stdlib_module_names and loaded.startswith(_STANDARD)
    return Origin.PYTHON if is_standard or file.startswith(_NO_FILE) else Origin.OTHER
