"""The one error and the one warning that users see."""

import sys
import warnings


class TrainprobeError(Exception):
    """Bad input or usage. The message names the file, the cause and the remedy."""


class TrainprobeWarning(UserWarning):
    """Something was not recorded as asked. The training is not affected."""


def warn(message: str) -> None:
    """Warn without ever raising, even where warnings are turned into errors."""
    try:
        warnings.warn(f"trainprobe: {message}", TrainprobeWarning, stacklevel=2)
    except TrainprobeWarning:
        print(f"trainprobe: {message}", file=sys.stderr)
