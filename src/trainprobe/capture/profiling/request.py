"""What is to be profiled, and the files that it goes into. It imports no framework."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainprobe.capture.disk import given_reserve
from trainprobe.capture.frameworks import TORCH, Framework
from trainprobe.capture.options import Numbers, Spans, parse_numbers
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store import layout
from trainprobe.store.files import output_folder, remove

DEFAULT_STEPS = "5-7"
_CAPTURE = re.compile(r"rank(\d+)(?:(?:\.\d{10,})?\.pt\.trace\.json|_[\d_]+_ascend_pt)")


@dataclass(frozen=True)
class Request:
    folder: Path
    steps: Spans
    ranks: Spans
    overwrite: bool

    def stretch_from(self, first: int) -> range:
        """The chosen steps that follow `first` without a gap. They share a trace."""
        end = first
        for low, high in sorted(self.steps.spans):
            if low <= end <= high:
                end = high + 1
        return range(first, end)

    def trace_file(self, rank: int, first_step: int) -> Path:
        """Several of one rank are named as tensorboard_trace_handler names them."""
        start = min(self.steps.spans)[0]
        is_only = self.steps.ends_before(self.stretch_from(start).stop)
        return self.folder / f"rank{rank}{'' if is_only else f'.{first_step:010}'}.pt.trace.json"

    def prepare_folder(self, rank: int, world_size: int) -> None:
        """Refuses or removes an earlier profile. Each rank of a launcher sees to its own."""
        folder = self.folder
        given_reserve()
        if layout.is_recorded(folder) or layout.is_monitored(folder):
            raise TrainprobeError(f"{folder} holds a run. Profile into another folder.")
        output_folder(folder)
        try:
            tempfile.TemporaryFile(dir=folder).close()
            for owner, path in list(captures_in(folder)):
                if owner != rank and owner < world_size:
                    continue
                if not self.overwrite:
                    raise TrainprobeError(
                        f"{folder} already holds a profile. Choose another folder, or replace "
                        "it with --overwrite."
                    )
                if rank in (owner, 0):
                    remove(path)
        except OSError as error:
            raise TrainprobeError(
                f"cannot write into {folder}: {error.strerror}. "
                "Choose a folder that you can write to."
            ) from None


def parse_request(
    framework: Framework,
    folder: Path,
    steps: Numbers = DEFAULT_STEPS,
    ranks: Numbers = None,
    overwrite: bool = False,
) -> Request:
    if framework.name != TORCH.name:
        raise TrainprobeError(
            f"--profile is for PyTorch, and the script uses {framework.title}. Profile it with "
            f"{framework.name}.profiler, and give that folder to `trainprobe profile`."
        )
    request = Request(
        folder, parse_numbers("steps", steps), parse_numbers("ranks", ranks), overwrite
    )
    if not request.steps.has_end:
        raise TrainprobeError(
            "--profile needs a last step, since the profiler keeps all its events in memory. "
            f"Give a few, such as --steps {DEFAULT_STEPS}."
        )
    return request


def captures_in(folder: Path) -> Iterator[tuple[int, Path]]:
    """Each with its rank."""
    for path in folder.iterdir():
        if match := _CAPTURE.fullmatch(path.name):
            yield int(match[1]), path
