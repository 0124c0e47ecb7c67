"""Call stacks as stack.json has them."""

import linecache
import os
from types import CodeType, FrameType

import trainprobe
from trainprobe.compat.dump_writer import Stack, frame_text

_PACKAGE = os.path.dirname(trainprobe.__file__) + os.sep
_LAUNCHER = os.path.join(_PACKAGE, "launching", "launcher.py")
# construct.json names these as the parents of the APIs that they call.
_STAGES = {
    os.path.join("torch", "optim", "optimizer.py"): "optimizer",
    os.path.join("torch", "nn", "utils", "clip_grad.py"): "clip_grad",
    os.path.join("mindspore", "nn", "optim", "optimizer.py"): "optimizer",
}


class Stacks:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Stack, str | None]] = {}
        self._codes: dict[int, CodeType] = {}  # keeps their identities from being reused

    def capture(self, frame: FrameType | None) -> tuple[Stack, str | None]:
        """The frames, innermost first, and the stage of the training that they are in, if any."""
        frames = []
        while frame is not None and frame.f_code.co_filename != _LAUNCHER:
            frames.append(frame)
            frame = frame.f_back
        key = tuple(x for each in frames for x in (id(each.f_code), each.f_lasti))
        if key not in self._known:
            self._codes.update((id(each.f_code), each.f_code) for each in frames)
            shown = [each for each in frames if not each.f_code.co_filename.startswith(_PACKAGE)]
            files = [each.f_code.co_filename for each in shown]
            stages = (stage for end, stage in _STAGES.items() for f in files if f.endswith(end))
            self._known[key] = tuple(map(_text, shown)), next(stages, None)
        return self._known[key]


def _text(frame: FrameType) -> str:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return frame_text(file, line, frame.f_code.co_name, linecache.getline(file, line).strip())
