"""PyTorch's global switches that bear on numerics."""

import os
import random

import numpy as np
import torch


def reduced_precision() -> tuple[str, ...]:
    """Which fp32 operators a device may compute with fewer bits, as "cuda.matmul" and so on."""
    backends = torch.backends
    npu = getattr(torch, "npu", None)
    switches = {
        "cuda.matmul": backends.cuda.matmul,
        "cuda.conv": getattr(backends.cudnn, "conv", backends.cudnn),
        "cpu.matmul": getattr(backends.mkldnn, "matmul", None),
        "cpu.conv": getattr(backends.mkldnn, "conv", None),
        "npu.matmul": getattr(npu, "matmul", None),
        "npu.conv": getattr(npu, "conv", None),
    }
    return tuple(name for name, switch in switches.items() if _is_reduced(switch))


def _is_reduced(switch: object) -> bool:
    # The newest spelling comes first: once that is set, reading the older one raises.
    for name in ("fp32_precision", "allow_tf32", "allow_hf32"):
        try:
            return getattr(switch, name) in (True, "tf32", "bf16")
        except (AttributeError, RuntimeError):
            continue
    return False


def seed_everything(seed: int, deterministic: bool) -> None:
    os.environ["PYTHONHASHSEED"] = str(seed % 2**32)  # for the processes that this one starts
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)  # every device, plug-ins such as torch_npu included
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        # An operator with no deterministic form warns; raising would end the training.
        torch.use_deterministic_algorithms(True, warn_only=True)
