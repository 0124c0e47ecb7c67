"""What a run takes from an earlier dump: checksums (`bench_path`) and modules' inputs (`load`)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.msprobe.folders import find_dump
from trainprobe.schema.errors import TrainprobeError

_PARTS = {"input_args": "input", "input_kwargs": "input"}


class EarlierStep:
    """The tensors that one rank described in one step, by item name."""

    def __init__(self, option: str, path: Path, step: int, rank: int) -> None:
        dump = find_dump(path)
        steps = {} if dump is None else dump.by_rank.get(rank, {})
        if dump is not None and dump.is_one_rank:
            steps = next(iter(dump.by_rank.values()))
        file = next(iter(steps.values()), None) if dump and dump.is_one_step else steps.get(step)
        if file is None:
            raise TrainprobeError(
                f"{option}: {path} has no dump of step {step}, rank {rank}. "
                "Dump that step there first, or narrow `step` and `rank`."
            )
        self.file = file
        self.tensors: dict[str, dict[str, Any]] = {}
        for name, entry in JsonEntries(file, "data"):
            for part, value in entry.items() if isinstance(entry, dict) else ():
                self.tensors.update(_tensors_in(value, f"{name}.{_PARTS.get(part, part)}"))

    def checksum(self, item: str) -> Any:
        # A parameter's gradient is in a list, which its item name leaves out.
        return (self.tensors.get(item) or self.tensors.get(f"{item}.0") or {}).get("md5")


def _tensors_in(value: Any, item: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        if "shape" in value:
            yield item, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(each, f"{item}.{key}")
