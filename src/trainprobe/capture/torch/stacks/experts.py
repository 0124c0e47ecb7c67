"""Which of a layer's experts a rank holds. Each rank numbers its own from 0."""

from torch import nn

from trainprobe.capture.torch_base import private


def is_expert(weight: object) -> bool:
    """Megatron and DeepSpeed both mark so the weights that differ between data ranks."""
    return getattr(weight, "allreduce", True) is False


def count_experts(module: nn.Module) -> int:
    """Of a list of experts, or of one module with a numbered weight for each. Otherwise 0."""
    if isinstance(module, nn.ModuleList):
        return len(module) * ({is_expert(each) for each in module.parameters()} == {True})
    names = [name for name, each in private.own_tensors(module, False) if is_expert(each)]
    return sum(f"weight{number}" in names for number in range(len(names)))
