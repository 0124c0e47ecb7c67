"""Makes CUDA's attention kernels repeat, which they do not where PyTorch may only warn.

With `warn_only=True`, attention_backward.cu keeps the kernels that add atomically, and
sdp_utils.cpp still chooses cuDNN's. Without it, any operator with no deterministic form would end
the training. So it is lifted for the launch of these kernels alone.
"""

import functools
import os
import threading
from typing import Any

import torch

from trainprobe.capture.torch_base import private

_KERNELS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)
_lock = threading.RLock()


def make_attention_repeat() -> None:
    os.environ.setdefault("FLASH_ATTENTION_DETERMINISTIC", "1")  # transformers, for flash-attn
    torch.backends.cuda.enable_cudnn_sdp(False)
    _library()


@functools.cache
def _library() -> torch.library.Library:
    """Its kernels last as long as it does."""
    library = torch.library.Library("aten", "IMPL")
    for name in _KERNELS:
        kernel = functools.partial(_strictly, getattr(torch.ops.aten, name).default)
        # The last key before the device's, which compiled code passes too.
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _strictly(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    keys = private.after_backend_select(keys)
    with _lock:
        is_on = torch.are_deterministic_algorithms_enabled()
        only_warns = is_on and torch.is_deterministic_algorithms_warn_only_enabled()
        # The switch is the process's, and another GPU's backward thread would raise meanwhile.
        if not only_warns or private.gpus_in_use() > 1:
            return operator.redispatch(keys, *args, **kwargs)
        private.use_deterministic_kernels(True, warn_only=False)
        try:
            return operator.redispatch(keys, *args, **kwargs)
        finally:
            private.use_deterministic_kernels(True, warn_only=True)
