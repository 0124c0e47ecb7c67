"""`load`: modules take their inputs from an earlier dump."""

from typing import Any

import torch

from trainprobe.capture.interventions.input_override import OverrideInput
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import from_host
from trainprobe.compat.dumping.earlier_dumps import EarlierStep
from trainprobe.formats.msprobe.folders import tensor_file
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.schema.errors import TrainprobeError


class DumpedInputs(EarlierStep):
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
                overridden: torch.Tensor = OverrideInput.apply(own, [loaded])
        return overridden
