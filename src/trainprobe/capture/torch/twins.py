"""The parts of the PyTorch recorder that exist twice: in Python, and in C++ under `native/`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from trainprobe.capture.forward_index import ForwardIndex
from trainprobe.capture.memory import MemoryMap
from trainprobe.capture.step_records import StepRecords

if TYPE_CHECKING:
    from trainprobe.capture.torch.context import Context
    from trainprobe.capture.torch.interception import Interception
    from trainprobe.capture.torch.modules import ModuleRecorder
    from trainprobe.capture.torch.operators import OperatorRecorder

# The list takes what has to be removed when the recording closes.
Connect = Callable[
    ["Context", "ModuleRecorder", "OperatorRecorder | None", list[Any]], "Interception | None"
]


class Twins(NamedTuple):
    is_native: bool
    new_records: Callable[[], StepRecords]
    new_memories: Callable[[], MemoryMap]
    new_index: Callable[[int], ForwardIndex]
    connect: Connect
