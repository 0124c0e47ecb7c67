"""Hands operators to the recorder. In Python, a dispatch mode does that."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainprobe.capture.forward_index import ForwardIndex
from trainprobe.capture.memory import MemoryMap
from trainprobe.capture.step_records import StepRecords
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch.batched_transfers import watch_batches
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch.operators import OperatorRecorder
from trainprobe.capture.torch.twins import Twins
from trainprobe.capture.torch_base import private, private_compiler


class OperatorMode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would silently run eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # PyTorch's own way is two wrappers around every call, and an import that takes seconds.
        return not private.hide_from_compiler(cls.__torch_dispatch__)

    def __init__(self, context: Context, operators: OperatorRecorder) -> None:
        super().__init__()
        self._context, self._recording, self._operators = context, context.recording, operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recording, operators, begun = self._recording, self._operators, None
        if recording.live and not operators.paused:
            if types and any(map(distributed.hides_communication, types)):
                self._context.guarded(operators.defer, func, args, kwargs)
                return NotImplemented  # the subclass goes first, and its parts then arrive here
            with recording.journal.lock:
                try:
                    if not private.is_shallow_copy(func):
                        begun = operators.begin(func, args, kwargs, sys._getframe().f_back)
                except Exception as error:
                    recording.fail(error)
        run = private.entry_point(func) if begun is None else begun.form.traits.run
        try:
            for argument in args if begun is None else begun.tensors:
                if isinstance(argument, torch.Tensor) and argument.dtype.is_complex:
                    with private.lazy_conjugates_resolved():
                        result = run(*args, **kwargs)
                    break
            else:
                result = run(*args, **kwargs)
        except Exception as error:
            if begun is not None:
                self._context.guarded(operators.keep_failure, begun, error)
            raise
        if begun is not None and recording.live:
            with recording.journal.lock:
                try:
                    operators.finish(begun, result)
                except Exception as error:
                    recording.fail(error)
        return result


class Interception(ABC):
    def __init__(self, context: Context, operators: OperatorRecorder) -> None:
        self.operators, self._mode = operators, OperatorMode(context, operators)
        self._undo = ExitStack()
        self._undo.callback(private.route_higher_order_operators(self.in_mode).remove)
        watch_batches(context, operators, operators.kernels.patches)
        private_compiler.hide_from_its_import(operators.kernels.patches, self._undo)

    @abstractmethod
    def switch(self, on: bool) -> None:
        """For this thread, and the backward passes that it starts."""

    def close(self) -> None:
        self._undo.close()

    def in_mode(self) -> ExitStack:
        """The mode gets the operators, until this is closed."""
        undo = ExitStack()
        private.start_mode(self._mode)
        undo.callback(private.stop_mode, self._mode)
        return undo

    def choose_again(self) -> None:
        self.operators.choose_again()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While compiled code runs."""
        self.operators.paused = True
        try:
            with self.operators.kernels.patches.lifted():
                yield
        finally:
            self.operators.paused = False


class ModeInterception(Interception):
    def __init__(self, context: Context, operators: OperatorRecorder) -> None:
        super().__init__(context, operators)
        self._started: ExitStack | None = None
        operators.kernels.patches.add(private.let_subclasses_be_made())

    def switch(self, on: bool) -> None:
        # Leaving inference_mode restores the dispatcher's state from before it. A mode that
        # was stopped inside would then crash the next operator; one started inside falls silent.
        if self._started and torch.is_inference_mode_enabled() and private.modes_are_called():
            return
        if not (on and private.modes_are_called()):
            self._stop()
        if on and not self._started:
            self._started = self.in_mode()

    def close(self) -> None:
        self._stop()
        super().close()

    def _stop(self) -> None:
        if self._started:
            self._started.close()
            self._started = None


def _connect(
    context: Context, modules: object, operators: OperatorRecorder | None, handles: list[Any]
) -> Interception | None:
    return ModeInterception(context, operators) if operators else None


IN_PYTHON = Twins(False, StepRecords, MemoryMap, ForwardIndex, _connect)
