"""The errors and the warning that users see."""

import sys
import warnings
from typing import Any


class TrainprobeError(Exception):
    """Bad input or usage. The message names the file, the cause and the remedy."""


class DivergenceError(Exception):
    """Ends a training that was recorded with `against` and `stop=True`. Has the `verdict`."""

    def __init__(self, verdict: Any) -> None:
        super().__init__(verdict)
        self.verdict = verdict


class TrainprobeWarning(UserWarning):
    """Something was not recorded as asked. The training is not affected."""


def warn(message: str) -> None:
    """Warn without ever raising, even where warnings are turned into errors."""
    try:
        warnings.warn(f"trainprobe: {message}", TrainprobeWarning, stacklevel=2)
    except TrainprobeWarning:
        print(f"trainprobe: {message}", file=sys.stderr)
