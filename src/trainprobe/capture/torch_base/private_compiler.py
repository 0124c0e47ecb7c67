"""The uses of PyTorch's private interface that keep recording and torch.compile apart."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, MethodType
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from trainprobe.capture.patching import Patch, Patches, wrap
from trainprobe.capture.script_hooks import after_import
from trainprobe.capture.torch_base.private import (
    TorchDispatchMode,
    hide_from_compiler,
    modes_lifted,
)

_COMPILER = "torch._dynamo.eval_frame"
_HOOK_KEY = -1


def _never_compile(function: Callable[..., Any]) -> None:
    """Older releases can leave out a function, but not what it calls."""
    if not hide_from_compiler(function):
        frames: Any = torch._C._dynamo.eval_frame
        frames.skip_code(function.__code__)


class CompiledCall(NamedTuple):
    function: Any
    args: Any
    kwargs: Any


def compiler_is_loaded() -> bool:
    return _COMPILER in sys.modules


def load_compiler() -> None:
    importlib.import_module(_COMPILER)


def hide_from_its_import(patches: Patches, undo: ExitStack) -> None:
    """As it is imported, the compiler checks and notes the functions that it replaces."""
    if "torch._dynamo" in sys.modules:
        return
    lifted = undo.enter_context(ExitStack())
    undo.enter_context(
        after_import("torch._dynamo.polyfills", lambda _: lifted.enter_context(patches.lifted()))
    )
    undo.enter_context(after_import("torch._dynamo", lambda _: lifted.close()))


def watch_compiled_calls(passing: Callable[[FrameType, bool], None], undo: ExitStack) -> bool:
    """Call `passing` at both ends of each compiled call. False if this release hides them."""
    compiler, hooks = importlib.import_module(_COMPILER), torch.nn.modules.module
    frames: Any = torch._C._dynamo.eval_frame
    original = getattr(compiler, "_maybe_set_eval_frame", None)
    if original is None:
        return False

    def switch(callback: Any) -> Any:
        frame = sys._getframe(1)
        code = frame.f_code  # older releases name it like the wrapper that disables the compiler
        if code.co_name == "compile_wrapper" or "cleanups" in code.co_varnames:
            active = frames.set_eval_frame(None)  # older releases leave it on until here
            try:
                passing(frame, callback is not None)
            finally:
                frames.set_eval_frame(active)
        return original(callback)

    def has_other_hooks() -> bool:
        """A compiled module warns of global hooks, and warnings may be errors."""
        with own_hooks_lifted():
            return bool(has_any and has_any())

    _never_compile(switch)
    undo.enter_context(Patch(compiler, "_maybe_set_eval_frame", switch))
    if has_any := getattr(hooks, "_has_any_global_hook", None):
        undo.enter_context(Patch(hooks, "_has_any_global_hook", has_other_hooks))
    return True


def hide_from_export(undo: ExitStack) -> None:
    """torch.export runs the model on fake tensors, and its strict form refuses global hooks."""

    def unseen(export: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with own_hooks_lifted():
            return export(*args, **kwargs)

    def hide(tracer: Any) -> None:
        undo.enter_context(wrap(tracer, "_export", unseen))

    undo.enter_context(after_import("torch.export._trace", hide))


def compiled_call(frame: FrameType) -> CompiledCall:
    names = frame.f_locals
    return CompiledCall(names.get("fn"), names.get("args", ()), names.get("kwargs", {}))


def renew_saved_keys(frame: FrameType) -> None:
    """Release 2.13 has noted the thread's dispatch keys by now, and is about to force them."""
    names = frame.f_locals
    if "saved_include_set" in names:
        names["saved_include_set"] = torch._C._dispatch_tls_local_include_set()
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def with_result(frame: FrameType, action: Callable[[Any], None]) -> None:
    """Call `action` with what a compiled call, which is ending in `frame`, returns."""
    if "result" in frame.f_code.co_varnames or sys.getprofile() is not None:
        action(frame.f_locals.get("result"))
        return

    # Older releases keep it in no variable, so it shows only as the frame returns.
    def on_event(ending: FrameType, event: str, result: Any) -> None:
        if ending is frame and event == "return":
            sys.setprofile(None)
            action(result)

    _never_compile(on_event)
    sys.setprofile(on_event)


@contextmanager
def own_modes_lifted() -> Iterator[None]:
    """Under any mode, older releases silently run eagerly what they should compile."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    is_ours = all(type(mode).__module__.startswith("trainprobe.") for mode in stack)
    with ExitStack() as undo:
        if stack and is_ours and not hasattr(TorchDispatchMode, "ignore_compile_internals"):
            undo.enter_context(modes_lifted(len(stack)))
            for flag in "_is_in_torch_dispatch_mode", "_is_in_non_infra_torch_dispatch_mode":
                undo.enter_context(Patch(_python_dispatch, flag, False))
        yield


def called_module(function: Any) -> torch.nn.Module | None:
    """The module whose whole call, hooks included, `function` is."""
    while not isinstance(function, torch.nn.Module | MethodType | None):
        function = getattr(function, "__wrapped__", None)
    if isinstance(function, MethodType):
        whole = function.__name__ in ("__call__", "_call_impl", "_wrapped_call_impl")
        function = function.__self__ if whole else None
    return function if isinstance(function, torch.nn.Module) else None


@contextmanager
def own_hooks_lifted() -> Iterator[None]:
    modules, optimizers = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    tables = (
        modules._global_forward_pre_hooks,
        modules._global_forward_hooks,
        optimizers._global_optimizer_pre_hooks,
        optimizers._global_optimizer_post_hooks,
    )
    ours = {
        key
        for table in tables
        for key, hook in table.items()
        if str(getattr(hook, "__module__", "")).startswith("trainprobe.")
    }
    lifted: list[tuple[Any, Any]] = [
        (table, {key: table.pop(key) for key in ours & table.keys()})
        for table in (*tables, modules._global_forward_hooks_always_called)
    ]
    try:
        yield
    finally:
        for table, hooks in lifted:
            table.update(hooks)
            for key in sorted(table) if hooks else ():  # keys rise in the order of registration
                table[key] = table.pop(key)


@contextmanager
def hooks_with_fixed_keys(
    module: torch.nn.Module, before: Callable[..., None], after: Callable[..., None]
) -> Iterator[None]:
    """Compiled code is guarded on its hooks' keys, which registering would number anew."""
    entries: tuple[tuple[dict[int, Any], Any], ...] = (
        (module._forward_pre_hooks, before),
        (module._forward_pre_hooks_with_kwargs, True),
        (module._forward_hooks, after),
    )
    for table, entry in entries:
        table[_HOOK_KEY] = entry
    module._forward_pre_hooks.move_to_end(_HOOK_KEY, last=False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for table, _ in entries:
            table.pop(_HOOK_KEY, None)


def keep_in_order(operator: Any) -> None:
    """The compiler would drop a custom operator that returns nothing."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(operator._opoverload, effects._EffectType.ORDERED)
