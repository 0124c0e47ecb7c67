"""Tells the exceptions of a script's signal handlers from the recorder's own.

Python runs a handler wherever the main thread happens to be, which is often inside the recorder.
"""

import inspect
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_from_handler(error: BaseException) -> bool:
    """A handler is known by its arguments, since it may be a method, or have replaced itself."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            names, rest, _, values = inspect.getargvalues(frame)
            given = [values.get(name) for name in names]
            given += values[rest] if rest and type(values.get(rest)) is tuple else ()
            if any(isinstance(a, int) and type(b) is FrameType for a, b in pairwise(given)):
                return True
    return False


def pass_on_if_from_handler(error: Exception) -> None:
    """For whoever has caught an Exception in order to keep it from the training."""
    if is_from_handler(error):
        raise error


@contextmanager
def own_errors_suppressed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        pass_on_if_from_handler(error)
