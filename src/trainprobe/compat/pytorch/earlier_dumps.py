"""What a run takes from an earlier dump: checksums (`bench_path`) and modules' inputs (`load`)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trainprobe.capture.torch import private
from trainprobe.capture.torch.lent_inputs import Exchange
from trainprobe.capture.torch.unwrapping import from_host
from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.msprobe.folders import find_dump, tensor_file
from trainprobe.formats.tensor_files import read_tensor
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

    def loaded(self, value: Any, item: str) -> Any:
        """`value`, with the dumped tensors in the places of its own."""
        if isinstance(value, torch.Tensor):
            return self._load(value, item)
        if type(value) is dict:
            return {key: self.loaded(each, f"{item}.{key}") for key, each in value.items()}
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self.loaded(each, f"{item}.{n}") for n, each in enumerate(value)]
            return getattr(type(value), "_make", type(value))(items)
        return value

    def _load(self, own: torch.Tensor, item: str) -> torch.Tensor:
        file = tensor_file(self.file, self.tensors.get(item, {}).get("data_name"))
        if file is None:
            raise TrainprobeError(
                f"load: {self.file.parent} has not saved {item}. Dump it with the task tensor."
            )
        array, differentiable = read_tensor(file), torch.is_grad_enabled()
        if array.shape != tuple(own.shape):
            raise TrainprobeError(
                f"load: {file} has the shape {list(array.shape)}, and this run's input "
                f"{list(own.shape)}. Run both with the same batch size and layout."
            )
        with private.unobserved():
            loaded = torch.empty_like(own).copy_(from_host(array).to(own.dtype))
            with torch.set_grad_enabled(differentiable):
                exchanged: torch.Tensor = Exchange.apply(own, [loaded])
        return exchanged


def _tensors_in(value: Any, item: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        if "shape" in value:
            yield item, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(each, f"{item}.{key}")
