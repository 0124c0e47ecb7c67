"""Digests of the global random generators. Reading them draws nothing."""

import random
import sys
import zlib
from array import array
from contextlib import suppress

import numpy as np
import torch

from trainprobe.capture.torch_base import private


def generator_digests() -> dict[str, int]:
    states = {"Python": array("I", random.getstate()[1]).tobytes()}
    if "numpy.random" in sys.modules:
        state = np.random.get_state(legacy=False)["state"]
        states["NumPy"] = b"".join(
            each.tobytes() if isinstance(each, np.ndarray) else repr(each).encode()
            for each in state.values()
        )
    # A CUDA graph may be being captured, and a backend may lack these functions.
    with private.unobserved(), suppress(RuntimeError, AttributeError):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
        for name in "cuda", "npu":
            if (device := vars(torch).get(name)) and device.is_initialized():
                states[f"torch.{name}"] = device.get_rng_state().numpy().tobytes()
    return {name: zlib.crc32(state) for name, state in states.items()}
