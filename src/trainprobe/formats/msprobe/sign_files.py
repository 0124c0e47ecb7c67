"""grad_probe's arrays of signs: one file for each parameter and step."""

import re
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.tensor_files import map_npy
from trainprobe.formats.torch_archives import reading
from trainprobe.schema.errors import TrainprobeError

_UNFIT = re.compile(r'[\x00-\x1f/\\:*?"<>|]')
_LONGEST = 240  # bytes


def sign_file(folder: Path, name: str) -> Path:
    """No name leads out of the folder. One that is unfit for a file gets a digest."""
    raw = name.encode("utf-8", "backslashreplace")
    if _UNFIT.search(name) or len(raw) > _LONGEST:
        name = f"{_UNFIT.sub('_', name)[:50]}-{blake2b(raw, digest_size=8).hexdigest()}"
    return folder / f"{name}.npy"


def read_signs(path: Path) -> NDArray[np.bool_]:
    """Mapped, so that a sample of a large array is cheap."""
    with reading(path, "signs", "Record that step again."):
        signs = map_npy(path)
    if signs.dtype != np.bool_:
        raise TrainprobeError(f"{path} holds {signs.dtype}, not signs. Is it the right file?")
    return np.atleast_1d(signs)
