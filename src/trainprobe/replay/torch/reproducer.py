"""Writes a standalone script for one call, with its inputs and their float64 results."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from trainprobe.replay import scripts
from trainprobe.replay.examination import Examination
from trainprobe.replay.invocation import Array, Invocation
from trainprobe.replay.jobs import Job
from trainprobe.replay.torch.kernel import TorchKernel, as_tensor
from trainprobe.store.atomic import atomic_output


def write_inputs(call: Invocation, path: Path) -> None:
    _save({call.signature.inputs[slot]: each.array for slot, each in call.inputs.items()}, path)


def write_reproducer(
    kernel: TorchKernel, found: Examination, path: Path, imports: tuple[str, ...], job: Job
) -> None:
    call, common, arrays = scripts.contents(kernel, found, kernel.position, imports, job)
    signature, names = call.signature, call.signature.inputs
    description = {
        "operator": [*signature.name.split(".", 1), signature.overload or "default"],
        "arguments": {k: scripts.literal(v, names) for k, v in signature.arguments.items()},
        "on_host": [names[s] for s, x in call.inputs.items() if x.device != call.device],
        "reduced_precision": sorted(set(call.reduced_precision)),
        **common,
    }
    _save(arrays, path.with_suffix(".safetensors"))
    scripts.write_script(__package__, description, path)


def _save(arrays: dict[str, Array], path: Path) -> None:
    tensors = {}
    for name, array in arrays.items():
        tensor = as_tensor(np.array(array))
        if tensor.is_complex():
            name, tensor = f"{name}.complex", torch.view_as_real(tensor)
        tensors[name] = tensor
    with atomic_output(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors))
