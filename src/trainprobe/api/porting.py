"""Gives a model the weights of another, whichever frameworks the two are written in."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from trainprobe.analysis.weights.for_copying import Described, must_transpose, pair_for_copying
from trainprobe.formats.mapping import given_mapping
from trainprobe.schema.errors import TrainprobeError


class _Weight(NamedTuple):
    described: Described
    read: Callable[[], NDArray[Any]]
    write: Callable[[NDArray[Any]], object]


def copy_weights(
    source: Any,
    target: Any,
    mapping: str | os.PathLike[str] | Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Overwrite the weights and running statistics of `target` with those of `source`.

    Each is a torch.nn.Module or a mindspore.nn.Cell. Unless every weight of both finds its
    counterpart, nothing is copied. Returns the target's names, each with the source's.

    Args:
        mapping: The target's modules or weights to the source's, as a dictionary or a file.
            Needed only where names, order and shapes do not show it.
    """
    given = given_mapping(mapping)
    theirs, ours = dict(_weights(source, "source")), dict(_weights(target, "target"))
    left, right = ({name: w.described for name, w in side.items()} for side in (theirs, ours))
    pairs = pair_for_copying(left, right, given)
    turns = {name: must_transpose(left[other], right[name], name) for name, other in pairs.items()}
    for name, other in pairs.items():
        values = theirs[other].read()
        ours[name].write((values.T if turns[name] else values).reshape(right[name].shape).copy())
    return pairs


def _weights(model: Any, role: str) -> Iterator[tuple[str, _Weight]]:
    torch, mindspore = sys.modules.get("torch"), sys.modules.get("mindspore")
    if torch and isinstance(model, torch.nn.Module):
        return _of_module(torch, model)
    if mindspore and isinstance(model, mindspore.nn.Cell):
        return _of_cell(mindspore, model)
    raise TrainprobeError(
        f"the {role} must be a torch.nn.Module or a mindspore.nn.Cell, not {type(model).__name__}."
    )


def _of_module(torch: Any, model: Any) -> Iterator[tuple[str, _Weight]]:
    def weight(name: str, tensor: Any) -> _Weight:
        owner, values = model.get_submodule(name.rpartition(".")[0]), tensor.detach()
        is_transposed = type(owner).__name__ == "Conv1D" and tensor.dim() == 2  # GPT-2's
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bf16
        return _Weight(
            Described(tuple(tensor.shape), isinstance(tensor, torch.nn.Parameter), is_transposed),
            lambda: (values.float() if is_narrow else values).to("cpu", copy=True).numpy(),
            lambda array: values.copy_(torch.from_numpy(array)),
        )

    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        yield name, weight(name, tensor)


def _of_cell(mindspore: Any, model: Any) -> Iterator[tuple[str, _Weight]]:
    def is_placeholder(name: str, parameter: Any) -> bool:
        """A norm with `affine=False` keeps a gamma of ones and a beta of zeros."""
        neutral = {"gamma": 1, "beta": 0}.get(name.rpartition(".")[2])
        if neutral is None or parameter.requires_grad:
            return False
        return bool((parameter.float().asnumpy() == neutral).all())

    def weight(parameter: Any, is_needed: bool, is_transposed: bool) -> _Weight:
        is_narrow = parameter.dtype == mindspore.bfloat16
        return _Weight(
            Described(tuple(parameter.shape), is_needed, is_transposed),
            lambda: (parameter.float() if is_narrow else parameter).asnumpy(),
            lambda array: parameter.set_data(mindspore.Tensor(array).astype(parameter.dtype)),
        )

    cells = dict(model.cells_and_names())
    for name, parameter in model.parameters_and_names():
        kind = type(cells.get(name.rpartition(".")[0])).__name__
        is_transposed = kind == "Conv1D" and parameter.ndim == 2
        yield name, weight(parameter, not is_placeholder(name, parameter), is_transposed)
