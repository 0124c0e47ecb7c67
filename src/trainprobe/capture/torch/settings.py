"""The process's rank, and PyTorch's global switches that bear on numerics."""

import os
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

import torch

from trainprobe.capture import frameworks, ranks

# Attributes of torch, or its functions without arguments.
_SWITCHES = {
    "float32 matmul precision": "get_float32_matmul_precision",
    "default dtype": "get_default_dtype",
    "deterministic algorithms": "are_deterministic_algorithms_enabled",
    "cudnn.enabled": "backends.cudnn.enabled",
    "cudnn.deterministic": "backends.cudnn.deterministic",
    "cudnn.benchmark": "backends.cudnn.benchmark",
    "mkldnn.enabled": "backends.mkldnn.enabled",
    "fp16 reductions in matmul": "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "bf16 reductions in matmul": "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "fp16 accumulation in matmul": "backends.cuda.matmul.allow_fp16_accumulation",
    "flash attention": "backends.cuda.flash_sdp_enabled",
    "memory-efficient attention": "backends.cuda.mem_efficient_sdp_enabled",
    "cuDNN attention": "backends.cuda.cudnn_sdp_enabled",
    "math attention": "backends.cuda.math_sdp_enabled",
}
_SHORT_FLOATS = {"cuda": "TF32", "cpu": "TF32 or bf16", "npu": "HF32"}
_REDUCED: dict[str, tuple[object, ...]] = {
    "fp32_precision": ("tf32", "bf16"),
    "allow_tf32": (True,),
    "cube_math_type": (1, 2, 3),  # torch_npu's ALLOW_FP32_DOWN_PRECISION, USE_FP16 and USE_HF32
    "allow_hf32": (True,),
}


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return ranks.without_group(frameworks.TORCH)


def switches() -> dict[str, str]:
    reduced = reduced_precision()
    found = {
        f"{form} in {device}.{operator}": str(f"{device}.{operator}" in reduced)
        for device, form in _SHORT_FLOATS.items()
        for operator in ("matmul", "conv")
    }
    for name, path in _SWITCHES.items():
        with suppress(AttributeError, RuntimeError):  # another release, or mixed spellings
            value = attrgetter(path)(torch)
            found[name] = str(value() if callable(value) else value)
    return found


def autocast() -> dict[str, str]:
    """It means something only inside a forward pass."""
    types = set()
    for device in "cpu", "cuda", "npu", "xpu":
        with suppress(AttributeError, RuntimeError, TypeError):
            if torch.is_autocast_enabled(device):
                types.add(str(torch.get_autocast_dtype(device)))
    return {"autocast": ", ".join(sorted(types)) or "off"}


def reduced_precision() -> tuple[str, ...]:
    """Which fp32 operators a device may compute with fewer bits, as "cuda.matmul" and so on."""
    backends = torch.backends
    npu = getattr(torch, "npu", None)
    switches = {
        "cuda.matmul": backends.cuda.matmul,
        "cuda.conv": getattr(backends.cudnn, "conv", backends.cudnn),
        "cuda.rnn": getattr(backends.cudnn, "rnn", backends.cudnn),
        "cpu.matmul": getattr(backends.mkldnn, "matmul", None),
        "cpu.conv": getattr(backends.mkldnn, "conv", None),
        "npu.matmul": getattr(npu, "matmul", None),
        "npu.conv": getattr(npu, "conv", None),
    }
    return tuple(name for name, switch in switches.items() if _is_reduced(switch))


def _is_reduced(switch: object) -> bool:
    # The newest spelling comes first: once that is set, reading the older one raises.
    for name, reduced in _REDUCED.items():
        with suppress(AttributeError, RuntimeError):
            if (value := getattr(switch, name)) is not None:  # torch_npu's answer to any name
                return value in reduced
    return False


def seed_framework(seed: int, deterministic: bool, switch: Callable[..., None]) -> None:
    torch.manual_seed(seed)  # every device, plug-ins such as torch_npu included
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        # An operator with no deterministic form warns; raising would end the training.
        switch(True, warn_only=True)
