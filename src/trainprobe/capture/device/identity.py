"""All that decides whether a path to fingerprints works on a device."""

import hashlib
import os
import platform
import re
import shutil
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec
import numpy as np
import torch

from trainprobe import __version__
from trainprobe.capture.device import scan
from trainprobe.capture.device.fingerprint import OPERATORS, TRITON
from trainprobe.capture.torch_base import private

_DRIVER_FILES = (
    "/proc/driver/nvidia/version",
    "/sys/module/amdgpu/version",
    "/usr/local/Ascend/driver/version.info",
)
# They choose libraries, compilers or kernels. Those that differ between ranks are left out.
_VARIABLES = re.compile(
    r"(?!.*(VISIBLE_DEVICES|DEVICE_ID|CACHE_DIR)$)"
    r"(TRITON_|ASCEND_|ACL_|INF_NAN_MODE_|TASK_QUEUE_|HSA_|PYTORCH_ENABLE_|LD_|CC$|CUDA_HOME$)"
)


class Backend(msgspec.Struct, frozen=True):
    """What a child process needs to have the device as this process has it."""

    package: str  # that registers the device
    is_in_python: bool
    overrides: tuple[str, ...]  # operators of the path that have a kernel written in Python
    jit_compile: bool | None  # torch_npu has another set of kernels for each value


def backend_of(device: torch.device, path: str) -> Backend:
    module, kernels = getattr(torch, device.type, None), private.python_kernels(device)
    is_in_python = "empty" in kernels
    package = "torch" if is_in_python else getattr(module, "__name__", "torch").partition(".")[0]
    overrides = sorted(kernels & scan.OPERATORS) if path == OPERATORS else ()
    is_off = getattr(module, "is_jit_compile_false", None)
    return Backend(package, is_in_python, tuple(overrides), is_off and not is_off())


def identity(device: torch.device, path: str, backend: Backend) -> str:
    """A digest, which is the same for all devices of one model in one installation."""
    module, package = getattr(torch, device.type, None), sys.modules.get(backend.package)
    facts: list[object] = [path, device.type, backend, __version__, np.__version__, sys.version]
    facts += platform.machine(), platform.release(), torch.__version__, torch.version.git_version
    facts.append(getattr(package, "__version__", None))
    facts += sorted(item for item in os.environ.items() if _VARIABLES.match(item[0]))
    for name in "get_device_name", "get_device_capability":
        with suppress(Exception):  # not every backend has them
            facts.append(getattr(module, name)(device.index))
    if device.type == "npu":
        with suppress(Exception):  # older releases cannot tell
            facts.append(getattr(module, "utils").get_cann_version())  # noqa: B009
    folder = Path(__file__).parent
    files = [*map(Path, _DRIVER_FILES), *folder.glob("*.py"), *folder.parent.glob("native/*cu*")]
    for file in sorted(files):
        with suppress(OSError):
            facts.append(file.read_bytes())
    if path == TRITON:
        facts += _installed("triton"), shutil.which("gcc"), shutil.which("clang")
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _installed(package: str) -> object:
    """Tells one installation from another without importing it, which could end the process."""
    spec = PathFinder.find_spec(package)
    return spec and spec.origin and (spec.origin, os.stat(spec.origin).st_mtime)
