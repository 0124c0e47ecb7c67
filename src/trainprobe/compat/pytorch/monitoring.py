"""PyTorch, as msprobe's monitors see it."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import distributed

from trainprobe.capture.monitor.watch import Owner
from trainprobe.capture.torch.monitor.names import named_modules, named_parameters
from trainprobe.capture.torch.monitor.sampler import local_part
from trainprobe.capture.torch.monitor.watching import TorchWatch
from trainprobe.capture.torch.settings import rank_and_world_size
from trainprobe.compat.monitor.adapters import Pipeline, PlaceRows
from trainprobe.compat.pytorch.module_sides import ModuleSides
from trainprobe.schema.errors import TrainprobeError


class PyTorch:
    def __init__(self, model: Any, optimizer: Any, owner: Owner, place: PlaceRows) -> None:
        self.models = list(model) if isinstance(model, list | tuple) else [model]
        if not self.models or not all(isinstance(m, torch.nn.Module) for m in self.models):
            raise TrainprobeError(
                f"the model must be a torch.nn.Module or a list, not {type(model).__name__}."
            )
        self.watch: Any = TorchWatch(self.models, optimizer, {}, owner)
        self.sides = ModuleSides(self.watch.sampler, place)

    def rank(self) -> int:
        return rank_and_world_size()[0]

    def pipeline(self, group: Any) -> Pipeline:
        if not (distributed.is_available() and distributed.is_initialized()):
            return Pipeline(0, [0])
        if group is None:
            return Pipeline(0, [distributed.get_rank()])
        return Pipeline(distributed.get_rank(group), distributed.get_process_group_ranks(group))

    def names(self) -> list[str]:
        return [name for name, _ in (*named_modules(self.models), *named_parameters(self.models))]

    def states(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        held = {
            id(p): (optimizer.state.get(p, {}), group)
            for optimizer in self.watch.optimizers
            for group in optimizer.param_groups
            for p in group["params"]
        }
        for name, parameter in named_parameters(self.models):
            found = held.get(id(parameter)) or held.get(id(getattr(parameter, "main_param", None)))
            if found and self.watch.sampler.wants(name):
                yield name, *found

    def floats(self, tensor: Any, dense: bool = False) -> Any:
        part = local_part(tensor) if isinstance(tensor, torch.Tensor) else None
        if part is None or not part.is_floating_point():
            return None
        if part.layout is not torch.strided:
            return part.to_dense().float() if dense else None
        return part.float() if dense or part.element_size() == 1 else part

    def norm(self, values: Any) -> float:
        return float(values.norm())

    def on_host(self, values: Any) -> NDArray[Any]:
        return values.detach().cpu().numpy()  # type: ignore[no-any-return]

    def scalar(self, value: float) -> Any:
        return torch.tensor(value)

    def type_name(self, tensor: Any) -> str:
        return str(tensor.dtype)

    def close(self) -> None:
        self.sides.remove()
        self.watch.close()
