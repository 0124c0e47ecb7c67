"""Compiles the fused kernel for an NVIDIA GPU, without one, and reports what the code needs.

python benchmarks/fused_compile.py [--arch 90] [TYPE ...]

Exits with 1 if a variant spills registers, flushes subnormals, or would be compiled again for
other sizes or addresses.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from trainprobe.capture.device import fused_kernel, fused_layout

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class AbsentDevice:
    """As much of a driver as compiling needs."""

    def __init__(self, arch: int) -> None:
        self.target = GPUTarget("cuda", arch, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target


def compiled(name: str, number: int):
    """With `number` for every argument."""
    kernel, constants = fused_kernel.gather, ()
    if name != "gather":
        element = fused_kernel.ELEMENTS[name]
        kernel = fused_kernel.scan
        constants = element, element.primitive_bitwidth // 8, fused_layout.THREADS
    arguments = [number] * (len(kernel.arg_names) - len(constants))
    return kernel.warmup(*arguments, *constants, grid=(1,), **fused_kernel.OPTIONS)


def resources(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    return {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("types", nargs="*", default=[*fused_kernel.ELEMENTS, "gather"])
    options = parser.parse_args()
    triton.runtime.driver.set_active(AbsentDevice(options.arch))
    print(f"Triton {triton.__version__}, sm_{options.arch}")
    failed = False
    for name in options.types:
        kernel = compiled(name, 1)
        used = resources(kernel.asm["cubin"])
        faults = {
            "spills": used["STACK"] or used["LOCAL"],
            "flushes subnormals": ".ftz" in kernel.asm["ptx"],
            "is specialised": any(compiled(name, n) is not kernel for n in (7, 16, 2**40)),
        }
        found = [fault for fault, present in faults.items() if present]
        failed |= bool(found)
        print(f"{name:10}{used['REG']:4} registers  {', '.join(found) or 'ok'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
