"""What torch.distributed says of groups, tensors and wrappers, much of it privately.

Nothing here communicates, and nothing imports a part of PyTorch that the program has not.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import distributed as dist

from trainprobe.numerics.cuts import DECLARED, Box
from trainprobe.schema.records import NONE, Group, Signature

_REHEARSALS = ("_shape_inference", "_forward_metadata_inference")
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, ())


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, _loaded("tensor._api", "DTensor"))


def _is_asynchronous(tensor: Any) -> bool:
    return isinstance(tensor, _loaded("_functional_collectives", "AsyncCollectiveTensor"))


@functools.cache
def hides_communication(kind: type) -> bool:
    """Whether an operator on this type runs collectives and local operators of its own."""
    names = ("DTensor", "AsyncCollectiveTensor")
    return any(
        base.__name__ in names and base.__module__.startswith("torch.distributed.")
        for base in kind.__mro__
    )


def is_planning() -> bool:
    """DTensor tries each new operator on fake tensors first."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def unfinished_wrapper(tensor: Any) -> Any:
    """The wrapper that waits for a functional collective at its first use, if it has not yet."""
    inner = tensor._local_tensor if is_distributed(tensor) else tensor
    return inner if _is_asynchronous(inner) and not inner.completed else None


def is_rehearsal(frame: FrameType | None) -> bool:
    """A pipeline stage first calls its model on made-up input, to learn the shapes."""
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    while frame is not None:
        if frame.f_code.co_name in _REHEARSALS and "pipelining" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


def moves_objects(frame: FrameType | None) -> bool:
    """Pickles hold paths, times and type names, which may differ between healthy runs."""
    while frame is not None:
        code = frame.f_code
        if "object" in code.co_name and code.co_filename.endswith("distributed_c10d.py"):
            return True
        if code.co_name == "get_lst_from_rank0":  # ZeRO-3 sends numbers that a process counts up
            return True
        frame = frame.f_back
    return False


def process_group(given: Any) -> Any:
    """From an operator's argument: a boxed group, a group or its name."""
    if isinstance(given, str):
        return dist.distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type, attr-defined]
    return dist.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def describe_group(group: Any) -> Group:
    return Group(str(group.group_name), tuple(dist.get_process_group_ranks(group)))


def sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # not every backend counts
        return NONE


def _asked_reduction() -> int:
    """Older releases show it only in the options of the Python function that was called."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename.endswith("distributed_c10d.py"):
            asked = getattr(frame.f_locals.get("opts"), "reduceOp", None)
            return NONE if asked is None else int(asked.op)
        frame = frame.f_back
    return NONE


def reduction_name(given: Any) -> str:
    if isinstance(given, torch.ScriptObject):
        number = given.op() if given._has_method("op") else _asked_reduction()  # type: ignore[attr-defined]
        return _REDUCTIONS[number] if 0 <= number < len(_REDUCTIONS) else "unknown"
    return str(given or "").lower()


def work_in(result: Any) -> Any:
    last = result[-1] if isinstance(result, tuple) and result else result
    if isinstance(last, dist.Work):
        return last
    try:
        return dist.Work.unbox(last) if isinstance(last, torch.ScriptObject) else None
    except (AttributeError, RuntimeError):
        return None


def is_on_current_stream(signature: Signature) -> bool:
    """Of a collective that has returned no Work, as NCCL's synchronous ones do since PyTorch 2.8.

    One that is being coalesced returns none either, but is launched only when its group ends.
    """
    is_coalesced = "coalesced" in signature.name or dist.distributed_c10d._world.pg_coalesce_state
    return signature.arguments.get("async_op") is False and not is_coalesced


def is_complete(work: Any) -> bool:
    """Asks without waiting. Even that is forbidden while a CUDA graph is captured."""
    if work is None or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    try:
        return bool(work.is_completed())
    except RuntimeError:
        return False


def placement_text(tensor: Any) -> str:
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or [f"dim{index}" for index in range(mesh.ndim)]
    dims = zip(names, mesh.shape, tensor.placements, strict=True)
    return ", ".join(f"{name}={size}: {placement!r}" for name, size, placement in dims)


def declared_box(tensor: Any) -> tuple[Box, str]:
    """Where a DTensor's local part lies, and the reduction that it still awaits."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, start = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    partial = next((str(p.reduce_op) for p in tensor.placements if p.is_partial()), "")
    box = Box(DECLARED, tuple(tensor.shape), tuple(map(int, start)), tuple(map(int, shape)))
    return box, partial


def mesh_lines(tensor: Any) -> Iterator[tuple[Group, bool]]:
    """This rank's group along each dimension of a DTensor's mesh, and whether it replicates."""
    mesh = tensor.device_mesh
    for dim, placement in enumerate(tensor.placements if mesh.get_coordinate() else ()):
        yield describe_group(mesh.get_group(dim)), placement.is_replicate()


def sharded_data_ranks(modules: Iterable[torch.nn.Module]) -> tuple[int, ...]:
    """The widest set of ranks over which FSDP2 shares out a batch."""
    found: list[tuple[int, ...]] = [()]
    for module in modules:
        if isinstance(module, _loaded("fsdp", "FSDPModule")):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            found += [tuple(g.mesh_info.mesh.mesh.flatten().tolist()) for g in groups if g]
    return max(found, key=len)
