"""Writes a standalone script for one call, with its inputs and their float64 results."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from trainprobe.replay import scripts
from trainprobe.replay.examination import Examination
from trainprobe.replay.invocation import Array, CannotRunError, Invocation
from trainprobe.replay.jobs import Job
from trainprobe.replay.mindspore.internals import entry_of, is_generated
from trainprobe.replay.mindspore.kernel import MindSporeKernel
from trainprobe.replay.mindspore.launches import GRADIENT, launch_of
from trainprobe.store.atomic import atomic_output


def write_inputs(call: Invocation, path: Path) -> None:
    _save({call.signature.inputs[slot]: each.array for slot, each in call.inputs.items()}, path)


def write_reproducer(
    kernel: MindSporeKernel, found: Examination, path: Path, imports: tuple[str, ...], job: Job
) -> None:
    call, common, arrays = scripts.contents(kernel, found, kernel.position, imports, job)
    if any(array.dtype.kind == "c" for array in (*arrays.values(), *kernel.run(call).values())):
        raise CannotRunError("a script for MindSpore holds no complex numbers")
    launch, names = launch_of(call.signature), call.signature.inputs
    attributes = {} if launch.custom or is_generated(launch.kernel) else launch.attributes
    description = {
        "kernel": launch.kernel,
        "entry": "" if launch.custom else entry_of(launch.kernel),
        "custom": launch.custom,
        "arguments": scripts.literal(launch.given, names),
        "attributes": {name: scripts.literal(value, names) for name, value in attributes.items()},
        "gradient": GRADIENT * launch.is_backward,
        "bfloat16": [names[s] for s, x in call.inputs.items() if x.array.dtype.name == "bfloat16"],
        **common,
    }
    _save(arrays, path.with_suffix(".safetensors"))
    scripts.write_script(__package__, description, path)


def _save(arrays: dict[str, Array], path: Path) -> None:
    """NumPy alone cannot read bfloat16, which fp32 holds exactly."""
    plain = {}
    for name, array in arrays.items():
        plain[name] = np.array(array, "f4" if array.dtype.name == "bfloat16" else None, order="C")
        if array.dtype.kind == "c":
            plain[name] = np.stack([array.real, array.imag], -1)
    with atomic_output(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(plain))
