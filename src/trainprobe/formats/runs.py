"""Opens whatever can stand for a run. The kind of input is detected, never declared."""

import os

from trainprobe.formats.cann.folders import find_cann_dump
from trainprobe.formats.cann.process import open_cann_dump
from trainprobe.formats.mindspore.folders import find_kernel_dump
from trainprobe.formats.mindspore.process import open_kernel_dump
from trainprobe.formats.msprobe.folders import find_dump, inner_dumps
from trainprobe.formats.msprobe.process import open_dump
from trainprobe.formats.parts import PARTS, join_parts
from trainprobe.formats.tensor_folders import open_tensor_files
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.schema.run import Run
from trainprobe.store import layout, reader


def open_run(location: str | os.PathLike[str]) -> Run:
    """A recorded run, a dump of msprobe, a kernel dump of CANN or MindSpore, or tensor files."""
    path = user_path(location)
    if os.path.exists(path) and not layout.is_recorded(path):
        if found := find_dump(path):
            return open_dump(path, found)
        if parts := [name for name in PARTS if os.path.isdir(path / name)]:
            if all(find_dump(path / name) or find_kernel_dump(path / name) for name in parts):
                return join_parts(path, {name: open_run(path / name) for name in parts})
        if files := find_cann_dump(path):
            return open_cann_dump(path, files)
        if kernels := find_kernel_dump(path):
            return open_kernel_dump(path, kernels)
        if run := open_tensor_files(path):
            return run
        if inner := inner_dumps(path):
            raise TrainprobeError(
                f"{path} holds dumps further down. Give one of them, such as {inner[0]}."
            )
        if path.suffix.lower() == ".json" and path.is_file():
            raise TrainprobeError(
                f"{path} is not a dump of msprobe. Give a dump.json or debug.json, or a folder of "
                "them. Traces are for `trainprobe profile`, and settings for `diff-config`."
            )
    return reader.open_run(path)
