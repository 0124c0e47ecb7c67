"""Takes out of two sets of results what an operator is free to choose."""

import numpy as np

from trainprobe.operators import Role
from trainprobe.replay.invocation import Array, Invocation, Results
from trainprobe.replay.standards import is_stock


def settled(call: Invocation, results: Results) -> Results:
    """Indices become the elements that they choose, so that ties may fall either way."""
    if not is_stock(call.signature):
        return results
    name, arguments, source = call.name, call.signature.arguments, call.tensor("self")
    if call.op.unique:
        return {key: results[key] for key in call.op.unique if key in results}
    if name == "linalg_qr":
        return {key: np.abs(array) for key, array in results.items()}
    if "batch_norm" in name and "backward" not in name and arguments.get("training") is False:
        return {key: array for key, array in results.items() if key in ("out0", "output")}
    if name == "native_batch_norm" and "out2" in results:
        return {**results, "out2": _inverse_deviation(call, results["out2"])}
    is_pool = "max_pool" in name and "backward" not in name
    if is_pool and "out1" in results:  # Ascend's indices are int32
        results = {**results, "out1": results["out1"].astype(np.int64)}
    if source is None or not source.size or not (Role.CHOOSES in call.op.roles or is_pool):
        return results
    if arguments.get("stable"):
        return results
    chosen = dict(results)
    for key, array in results.items():
        if array.dtype == np.int64 and (key != next(iter(results)) or name.startswith("arg")):
            chosen[key] = _taken(source, array, call, is_pool)
    if arguments.get("sorted") is False and source.ndim:
        axis = arguments["dim"]
        chosen = {k: np.sort(a.astype(np.float64), axis).astype(a.dtype) for k, a in chosen.items()}
    return chosen


def for_reference(call: Invocation) -> Invocation:
    """Gives a backward call what PyTorch's forward would have saved for it."""
    saved = call.tensor("save_invstd") if call.name == "native_batch_norm_backward" else None
    if saved is not None and call.signature.arguments["train"]:
        slot = call.signature.inputs.index("save_invstd")
        return call.with_arrays({slot: _inverse_deviation(call, saved)})
    return call


def _inverse_deviation(call: Invocation, saved: Array) -> Array:
    """Some of Ascend's batch norms save the variance in its place (BatchNormKernelNpu.cpp)."""
    x = call.tensor("input")
    if not call.device.startswith("npu") or x is None or saved.shape != x.shape[1:2]:
        return saved
    eps = call.signature.arguments["eps"]
    variance = x.astype(np.float64).var((0, *range(2, x.ndim)))
    if np.abs(saved - variance).sum() < np.abs(saved - (variance + eps) ** -0.5).sum():
        return np.asarray((saved.astype(np.float64) + eps) ** -0.5, saved.dtype)
    return saved


def _taken(source: Array, indices: Array, call: Invocation, is_pool: bool) -> Array:
    axis = call.signature.arguments.get("dim")
    if is_pool:
        planes = source.shape[: source.ndim - (3 if "3d" in call.name else 2)]
        source, along, axis = source.reshape(*planes, -1), indices.reshape(*planes, -1), -1
    elif axis is None or not source.ndim:
        source, along, axis = source.reshape(-1), indices.reshape(-1), 0
    else:
        along = indices if indices.ndim == source.ndim else np.expand_dims(indices, axis)
    if along.size and not 0 <= along.min() <= along.max() < source.shape[axis]:
        return indices  # which matches no element
    return np.take_along_axis(source, along, axis).reshape(indices.shape)


def writes_one_place_twice(call: Invocation) -> bool:
    """Which of several writes to one element stays is not defined."""
    name, arguments = call.name, call.signature.arguments
    if arguments.get("accumulate") or arguments.get("reduce") or not is_stock(call.signature):
        return False
    index, target = call.tensor("index"), call.tensor("self")
    if name == "scatter" and index is not None and index.ndim:
        return bool((np.diff(np.sort(index, arguments["dim"]), axis=arguments["dim"]) == 0).any())
    if name in ("index_copy", "put") and index is not None and target is not None:
        return bool(np.unique(index).size < index.size or (index < 0).any())
    if name in ("index_put", "_index_put_impl") and target is not None:
        parts = [
            slice(None) if item is None else call.inputs[item["tensor"]].array
            for item in arguments["indices"]
        ]
        places = np.arange(target.size).reshape(target.shape)[tuple(parts)]
        return bool(np.unique(places).size < places.size)
    return False
