"""Chooses between the two frameworks that msprobe's monitors know."""

from typing import Any

from trainprobe.capture.monitor.watch import Owner
from trainprobe.compat.monitor.adapters import Adapter, PlaceRows


def adapter_for(model: Any, optimizer: Any, owner: Owner, place: PlaceRows) -> Adapter:
    """Imports only the framework that the model is of. msprobe knows these two."""
    first = model[0] if isinstance(model, list | tuple) and model else model
    if any(kind.__module__.startswith("mindspore.") for kind in type(first).__mro__):
        from trainprobe.compat.mindspore.monitoring import MindSpore

        return MindSpore(model, optimizer, owner, place)
    from trainprobe.compat.pytorch.monitoring import PyTorch

    return PyTorch(model, optimizer, owner, place)
