"""What a host can be doing, and the names by which profilers show it."""

import re
from enum import IntEnum


class Activity(IntEnum):
    """Where spans nest, the later one here wins."""

    UNKNOWN = 0
    LAUNCHES = 1  # dispatching operators, and the short Python between them
    PYTHON = 2
    COMPUTING = 3  # only where the host is the device
    SLOW_CALLS = 4  # an operator or the runtime, for longer than any dispatch takes
    CPU_OPERATORS = 5
    COMMUNICATION = 6
    OPTIMIZER = 7
    HOST_SYNC = 8
    ALLOCATION = 9
    DATA_LOADER = 10
    GARBAGE_COLLECTION = 11
    COMPILATION = 12
    PROFILER = 13

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


_NAMED = {
    Activity.OPTIMIZER: r"Optimizer\.step#",
    Activity.ALLOCATION: r"(cuda|hip|AscendCL@aclrt|aclrt)(Malloc|Free|HostAlloc|HostMalloc)"
    r"|(cu|hip)Mem(Create|Map|Unmap|Release|SetAccess|Alloc|Free)"
    r"|<built-in function _(cuda|npu)_emptyCache",
    Activity.DATA_LOADER: r"enumerate\(Data(Loader|Pipe)\)"
    r"|.*torch/utils/data/dataloader\.py\(\d+\): __(next|iter|del)__",
    Activity.GARBAGE_COLLECTION: r"(Python )?GC$|<built-in function collect>",
    Activity.COMPILATION: r"(dynamo|entire_(frame|backward)_compile)$|.*\(dynamo_timed\)$"
    r"|.*torch/_dynamo/convert_frame\.py\(\d+\): _compile$"
    r"|.*triton/compiler/compiler\.py\(\d+\): compile$",
    Activity.PROFILER: r".*(torch(_npu)?/profiler/profiler\.py\(\d+\): (step|stop|start|__e\w+__)$"
    r"|trainprobe/capture/profiling/)",
}
_ACTIVITY = re.compile("|".join(f"(?P<{each.name}>{text})" for each, text in _NAMED.items()))
# Calls of the runtime that return only when the device has caught up.
BLOCKING = re.compile(r"(cu|hip|acl|AscendCL@)\w*(Synchronize|Memcpy|Free)")
SYNCHRONISING = re.compile(r"\S*(Synchronize|Memcpy(WithStream|DtoH(_v2)?)?$)")
READING = re.compile(r"aten::(item|to|copy_|is_nonzero|nonzero|_local_scalar_dense|equal)$")
COMPILED = re.compile(r"Torch-Compiled Region|## Call CompiledFxGraph|CompiledFunction")


def activity_of(name: str) -> Activity:
    match = _ACTIVITY.match(name[:1000])
    return Activity[match.lastgroup or ""] if match else Activity.UNKNOWN
