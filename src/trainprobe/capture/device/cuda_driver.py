"""Compiles `native/fingerprint.cu` with the NVRTC that PyTorch brings, and loads it on a GPU."""

import ctypes
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from trainprobe.capture import native
from trainprobe.capture.device import fused_layout
from trainprobe.capture.device.fused_launch import KernelError
from trainprobe.numerics import fingerprint, plain_scan

ELEMENTS = ("float32", "bfloat16", "float16", "bool", "int8", "uint8", "int32", "int64")
SOURCE, HEADER = (Path(native.__file__).with_name(n) for n in ("fingerprint.cu", "cuda_batch.h"))
_WORDS = "SUM SQUARES BODY_SQUARES HASH MASK_HASH COUNT NONZERO POSINF NEGINF MASKED NOT_LOW HIGH"
_CALLED = ("cuLaunchKernel", "cuStreamIsCapturing", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")


def source() -> str:
    """With the constants that it shares with the other kernels, and its header."""
    words = (*_WORDS.split(), "FIRST", "PARTS", "WIDTH", "THREADS")
    constants: dict[str, object] = {name: getattr(fused_layout, name) for name in words}
    constants |= {name.upper(): number for number, name in enumerate(ELEMENTS)}
    constants |= {"NANS": fused_layout.NAN, "INT64_HIGHEST": f"{2**63 - 1}LL"}
    for name in "GOLDEN", "MIX_FIRST", "MIX_SECOND", "NAN_WORD", "INTEGER_TAG":
        constants[name] = f"{int(getattr(plain_scan, name))}ULL"
    for name in "FILL_BELOW", "HALF_FILL_LOW", "HALF_FILL_HIGH":
        constants[name] = f"({float(getattr(fingerprint, name))}f)"
    header = HEADER.read_text("utf-8").replace("#pragma once", "")
    text = SOURCE.read_text("utf-8").replace(f'#include "{HEADER.name}"', header)
    return "".join(f"#define {name} {value}\n" for name, value in constants.items()) + text


def compiled(capability: tuple[int, int], nvrtc: ctypes.CDLL) -> bytes:
    """Machine code, since a driver that is older than NVRTC refuses its PTX."""
    program, size = c_void_p(), c_size_t()
    _check(nvrtc.nvrtcCreateProgram, byref(program), source().encode(), None, 0, None, None)
    try:
        words = b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17"
        if nvrtc.nvrtcCompileProgram(program, len(words), (c_char_p * len(words))(*words)):
            _check(nvrtc.nvrtcGetProgramLogSize, program, byref(size))
            log = ctypes.create_string_buffer(size.value + 1)
            _check(nvrtc.nvrtcGetProgramLog, program, log)
            raise KernelError("NVRTC says " + " ".join(log.value.decode(errors="replace").split()))
        _check(nvrtc.nvrtcGetCUBINSize, program, byref(size))
        code = ctypes.create_string_buffer(size.value)
        _check(nvrtc.nvrtcGetCUBIN, program, code)
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def open_nvrtc(name: str, packages: Path) -> ctypes.CDLL:
    """From NVIDIA's wheel among these packages, or else the system's."""
    with suppress(OSError, StopIteration):
        path = next(packages.glob(f"nvidia/*/lib/{name}"))
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))  # NVRTC asks for it by name alone
        return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)


def load(driver: ctypes.CDLL, index: int, code: bytes) -> dict[str, int]:
    """The addresses that `native/cuda_lanes.h` needs. The kernels stay loaded for good."""
    device, module = c_int(), c_void_p()
    handles = {name: c_void_p() for name in ("context", "scan", "gather")}
    _check(driver.cuInit, 0)
    _check(driver.cuDeviceGet, byref(device), index)
    _check(driver.cuDevicePrimaryCtxRetain, byref(handles["context"]), device)  # PyTorch's too
    _check(driver.cuCtxPushCurrent_v2, handles["context"])
    try:
        _check(driver.cuModuleLoadData, byref(module), code)
        for name in "scan", "gather":
            _check(driver.cuModuleGetFunction, byref(handles[name]), module, name.encode())
    finally:
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))
    handles |= {name: ctypes.cast(getattr(driver, name), c_void_p) for name in _CALLED}
    return {name: handle.value or 0 for name, handle in handles.items()}


def load_on(device: torch.device) -> dict[str, int]:
    major = str(torch.version.cuda).partition(".")[0]
    nvrtc = open_nvrtc(f"libnvrtc.so.{major}", Path(torch.__file__).parents[1])
    code = compiled(torch.cuda.get_device_capability(device), nvrtc)
    return load(ctypes.CDLL("libcuda.so.1"), device.index, code)


def _check(function: Any, *arguments: Any) -> None:
    if error := function(*arguments):
        raise KernelError(f"{function.__name__} gave error {error}")
