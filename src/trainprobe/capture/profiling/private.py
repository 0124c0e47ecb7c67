"""The uses of PyTorch's private interface for profiling. Each may be missing from a release."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from trainprobe.capture.patching import Patch, wrap

_STARTS = (
    ("torch.autograd.profiler", "_prepare_profiler"),
    ("torch.autograd.profiler", "_run_on_profiler_start"),  # also for emit_nvtx and emit_itt
)
_STOP = "torch.autograd.profiler", "_run_on_profiler_stop"


class PythonCall(NamedTuple):
    name: str
    start_ns: int
    file: str  # these three are the caller's
    line: int
    function: str
    module: tuple[int, str] | None  # the address and the class of a module that is called


@cache
def update_wrapper() -> CodeType:
    return torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def after_annotation(frame: FrameType, action: Callable[[], None]) -> Patch | None:
    """Calls `action` when `frame` has left its `with record_function(...)`.

    No hook runs there. The operator is looked up only then, so the patch lasts for microseconds.
    """
    operator: Any = getattr(torch.ops.profiler, "_record_function_exit", None)
    original = getattr(operator, "_RecordFunction", None)
    if original is None:
        return None

    def leave(record: Any) -> None:
        original(record)
        if sys._getframe(1).f_back is frame:
            action()

    return Patch(operator, "_RecordFunction", leave)


def follow_profilers(
    before_start: Callable[[], None], after_stop: Callable[[], None], undo: ExitStack
) -> None:
    """Of all that go through torch.autograd.profiler, from the beginning of their warm-up."""

    def starting(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before_start()
        return original(*args, **kwargs)

    def stopping(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        after_stop()
        return original(*args, **kwargs)

    for (module, name), around in (*((each, starting) for each in _STARTS), (_STOP, stopping)):
        if hasattr(sys.modules.get(module), name):
            undo.enter_context(wrap(sys.modules[module], name, around))


def is_profiler_enabled() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def with_garbage_collections() -> Any:
    """An `experimental_config`, or None."""
    with suppress(AttributeError, TypeError):
        return torch._C._profiler._ExperimentalConfig(record_python_gc_info=True)
    return None


def silence_in_fork() -> None:
    """Stopping the profiler would call into the parent's device."""
    sys.setprofile(None)
    torch._C._autograd._enable_record_function(False)


def python_calls(profiler: Any) -> Iterator[PythonCall | None]:
    """None for each event of another kind."""
    kinds = torch._C._profiler._EventType
    waiting = list(profiler.profiler.kineto_results.experimental_event_tree())
    while waiting:
        node = waiting.pop()
        waiting += node.children
        if (tag := node.tag) not in (kinds.PyCall, kinds.PyCCall):
            yield None
            continue
        fields = node.extra_fields
        caller, module = fields.caller, fields.module if tag == kinds.PyCall else None
        with suppress(UnicodeDecodeError):  # the names of code that has been freed since
            yield PythonCall(
                node.name,
                node.start_time_ns,
                caller.file_name,
                caller.line_number,
                caller.function_name,
                module and (module.self_ptr, module.cls_name),
            )
