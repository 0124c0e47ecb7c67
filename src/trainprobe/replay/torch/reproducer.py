"""Writes a standalone script for one call, with its inputs and their float64 results."""

import math
import pprint
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trainprobe.replay import ambiguity
from trainprobe.replay.examination import REPEAT, Examination
from trainprobe.replay.invocation import Array, CannotRunError, Invocation
from trainprobe.replay.jobs import Job
from trainprobe.replay.torch.kernel import TorchKernel, as_tensor
from trainprobe.store.atomic import atomic_output

_PLACEHOLDER = "CALL: dict = {}\n"


def write_inputs(call: Invocation, path: Path) -> None:
    _save({call.signature.inputs[slot]: each.array for slot, each in call.inputs.items()}, path)


def write_reproducer(
    kernel: TorchKernel, found: Examination, path: Path, imports: tuple[str, ...], job: Job
) -> None:
    """All that comes from the run goes into one literal."""
    call = found.call
    if call is None:
        raise CannotRunError("it has no results to compare")
    names = call.signature.inputs
    arrays = {f"input.{names[slot]}": each.array for slot, each in call.inputs.items()}
    actual, results = kernel.run(call), {}
    settled = ambiguity.settled(call, actual)
    for name, array in actual.items():
        comparison = found.comparisons.get(name)
        if found.check.standard == REPEAT or (comparison and settled.get(name) is array):
            results[name] = {"at": kernel.position(name, call), "limit": 0.0}
        if name in found.shapes:
            results[name] = {"at": kernel.position(name, call), "shape": list(found.shapes[name])}
        if comparison and name in results:
            results[name]["limit"] = comparison.measure().bound
            arrays[f"expected.{name}"] = comparison.reference
            arrays[f"allowed.{name}"] = comparison.allowances()
    if not results:
        raise CannotRunError("its results may differ by ties or signs, so no script can judge them")
    description = {
        "origin": f"rank {job.rank}, step {job.step}, call {job.call}",
        "operator": [*call.signature.name.split(".", 1), call.signature.overload or "default"],
        "arguments": {k: _literal(v, names) for k, v in call.signature.arguments.items()},
        "strides": {names[s]: list(x.strides) for s, x in call.inputs.items() if x.strides},
        "on_host": [names[s] for s, x in call.inputs.items() if x.device != call.device],
        "results": results,
        "device": call.device,
        "repeats": 20 if found.check.standard == REPEAT else 1,
        "reduced_precision": sorted(set(call.reduced_precision)),
        "imports": [str(Path(n).resolve()) if n.endswith(".py") else n for n in imports],
    }
    template = resources.files(__package__).joinpath("reproducer_template.py").read_text("utf-8")
    literal = pprint.pformat(description, width=92, sort_dicts=False).replace("\n", "\n       ")
    _save(arrays, path.with_suffix(".safetensors"))
    with atomic_output(path) as scratch:
        scratch.write_text(template.replace(_PLACEHOLDER, f"CALL = {literal}\n"), "utf-8")


def _literal(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_literal(item, names) for item in value]
    if isinstance(value, dict) and "tensor" in value:
        return {"tensor": names[value["tensor"]]}
    if isinstance(value, dict) and "complex" in value:
        return {"complex": repr(complex(*value["complex"]))}
    if isinstance(value, dict):
        return {"symbol": str(value.get("symbol"))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value if isinstance(value, bool | int | float | str | None) else str(value)


def _save(arrays: dict[str, Array], path: Path) -> None:
    tensors = {}
    for name, array in arrays.items():
        tensor = as_tensor(np.array(array))
        if tensor.is_complex():
            name, tensor = f"{name}.complex", torch.view_as_real(tensor)
        tensors[name] = tensor
    with atomic_output(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors))
