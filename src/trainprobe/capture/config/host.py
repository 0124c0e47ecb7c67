"""The packages, the environment and the generators of this process."""

import os
import platform
import random
import re
import struct
import sys
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import numpy as np

from trainprobe.capture.nested import storable_text
from trainprobe.schema.config import Settings
from trainprobe.schema.setting_names import VARIABLES

_DISTRIBUTION = re.compile(r"([\w.]+)-([\w.+!]+)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_TWISTER_FACTOR = 1812433253  # with which MT19937 spreads a seed over its state


def packages() -> Settings:
    """From the folders' names: importlib.metadata would open and parse a file for each."""
    found = {"python": platform.python_version()}
    for folder in sys.path:
        with suppress(OSError, TypeError, ValueError):
            for match in map(_DISTRIBUTION.fullmatch, sorted(os.listdir(folder or "."))):
                if match:
                    found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return found


def environment() -> Settings:
    present = sorted(VARIABLES.keys() & os.environ.keys())
    return {name: storable_text(os.environ[name]) for name in present}


def digest(state: bytes) -> str:
    return blake2b(state, digest_size=6).hexdigest()


def random_states() -> Settings:
    words = random.getstate()[1]
    states = {"Python": digest(struct.pack(f"<{len(words)}Q", *words))}
    if state := _numpy_state():
        states["NumPy"] = digest(state["key"].tobytes() + b"%d" % state["pos"])
    return states


def seeds() -> Settings:
    """NumPy's state begins with its seed until the first draw. Python's never shows it."""
    if state := _numpy_state():
        seed, following = map(int, state["key"][:2])
        if following == (_TWISTER_FACTOR * (seed ^ seed >> 30) + 1) % 2**32:
            return {"NumPy": str(seed)}
    return {}


def _numpy_state() -> Any:
    if "numpy.random" not in sys.modules:  # then nothing has seeded it or drawn from it
        return None
    state: Any = np.random.get_state(legacy=False)
    return state["state"] if state["bit_generator"] == "MT19937" else None
