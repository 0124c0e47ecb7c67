"""Interns the frames of Python stacks that lie in the user's code."""

import linecache
import os
import sysconfig
from bisect import bisect_right
from collections.abc import Callable, Iterable
from operator import itemgetter
from types import CodeType, FrameType

from trainprobe.capture.nested import storable_text
from trainprobe.schema.records import StackFrame

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_PACKAGE, "demo") + os.sep  # the only part of the package that trains
_COMMANDS = (
    os.path.join(_PACKAGE, "launching", "launcher.py"),
    os.path.join(_PACKAGE, "cli") + os.sep,
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MAX_TEXT = 240
_USER, _HIDDEN, _LAST = range(3)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


class StackFrames:
    def __init__(
        self,
        add: Callable[[StackFrame], int],
        framework: Iterable[str],
        engine_entries: Iterable[str],
    ) -> None:
        """`framework` holds folders to pass over; `engine_entries`, where backward starts."""
        self._add = add
        self._framework = (_PACKAGE, *framework)
        self._engine_entries = frozenset(engine_entries)
        # By identity, because hashing a code object reads all of it.
        self._roles: dict[int, int] = {}
        self._codes: dict[int, CodeType] = {}
        self._lines: dict[int, list[tuple[int, int, int | None]]] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._frames: dict[tuple[int, int, int], int] = {}

    def capture(self, frame: FrameType | None, stop: FrameType | None, caller: int) -> int:
        """The user's frames from `frame` up to `stop`, on top of the place `caller`."""
        roles, key = self._roles, [caller]
        while frame is not None and frame is not stop:
            code = id(frame.f_code)
            role = roles.get(code)
            if role is None:
                role = self._classify(frame.f_code)
            if role == _USER:
                key += (code, frame.f_lasti)
            elif role == _LAST:
                break
            frame = frame.f_back
        stack = tuple(key)
        place = self._stacks.get(stack)
        if place is None:
            place = caller
            for index in range(len(key) - 2, 0, -2):
                place = self._intern(place, key[index], key[index + 1])
            self._stacks[stack] = place
        return place

    def role(self, code: CodeType) -> int:
        """For `native/stack_frames.h`, which repeats the walk and asks here for all that is new."""
        return self._roles[id(code)] if id(code) in self._roles else self._classify(code)

    def _classify(self, code: CodeType) -> int:
        file = code.co_filename
        hidden = (
            (file.startswith(self._framework) and not file.startswith(_DEMO))
            or (file.startswith(_STANDARD_LIBRARY) and not _is_installed(file))
            or file.startswith("<frozen ")
        )
        last = hidden and (code.co_name in self._engine_entries or file.startswith(_COMMANDS))
        if not hidden:
            linecache.checkcache(file)  # a notebook may have reloaded an edited module
        self._codes[id(code)] = code
        role = self._roles[id(code)] = _LAST if last else _HIDDEN if hidden else _USER
        return role

    def _intern(self, caller: int, code_id: int, instruction: int) -> int:
        code = self._codes[code_id]
        if code_id not in self._lines:
            self._lines[code_id] = list(code.co_lines())
        ranges = self._lines[code_id]
        line = ranges[bisect_right(ranges, instruction, key=itemgetter(0)) - 1][2]
        line = line or code.co_firstlineno
        key = caller, code_id, line
        if key not in self._frames:
            file = code.co_filename
            text = storable_text(linecache.getline(file, line).strip()[:_MAX_TEXT])
            place = StackFrame(
                caller, storable_text(file), line, code.co_name, text, _is_installed(file)
            )
            self._frames[key] = self._add(place)
        return self._frames[key]
