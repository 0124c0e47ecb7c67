"""Callbacks that record or monitor a trainer: Hugging Face's, Lightning's or MindSpore's."""

import os
import sys
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from trainprobe.api.monitoring import Monitor, monitor
from trainprobe.api.recording import Recorder, record
from trainprobe.capture import frameworks
from trainprobe.capture.options import parse_choice

__all__ = ["huggingface", "lightning", "mindspore"]


class _Session:
    def __init__(self, job: str, folder: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self._monitors = parse_choice("job", job, ("monitor", "record")) == "monitor"
        self._folder, self._options, self._undo = folder, options, ExitStack()
        self._made(None, None, 0)  # so that a wrong option is refused before the training starts

    def _made(self, model: Any, optimizer: Any, step: int) -> Monitor | Recorder:
        if not self._monitors:
            options: dict[str, Any] = {"first_step": step} | self._options
            return record(model, self._folder, **options)
        resumed: dict[str, Any] = {"resume": step, "overwrite": False} if step else {}
        return monitor(model, optimizer, self._folder, **self._options | resumed)

    def start(self, model: Any, optimizer: Any, step: int) -> None:
        self.stop(None)  # the Hugging Face trainer tells no callback that it failed
        self._undo.enter_context(self._made(model, optimizer, step))

    def stop(self, error: BaseException | None) -> None:
        self._undo.__exit__(type(error) if error else None, error, None)


def huggingface(job: str, folder: str | os.PathLike[str], **options: Any) -> Any:
    """A callback for the Hugging Face Trainer.

    Args:
        job: "monitor" or "record".
        folder: Where the run is stored.
        options: The keywords of that function.
    """
    from transformers import TrainerCallback

    session = _Session(job, folder, options)

    class TrainprobeCallback(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            session.start(given["model"], given.get("optimizer"), state.global_step)

        def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            session.stop(None)

    return TrainprobeCallback()


def lightning(job: str, folder: str | os.PathLike[str], **options: Any) -> Any:
    """A callback for Lightning's Trainer.

    Args:
        job: "monitor" or "record".
        folder: Where the run is stored.
        options: The keywords of that function.
    """
    # Its two packages have a class each, and a trainer accepts only its own.
    is_old = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    base = import_module("pytorch_lightning" if is_old else "lightning.pytorch").Callback
    session = _Session(job, folder, options)

    class TrainprobeCallback(base):  # type: ignore[misc, valid-type]
        def on_train_start(self, trainer: Any, module: Any) -> None:
            step = trainer.global_step // max(len(trainer.optimizers), 1)
            if job == "record" and len(trainer.optimizers) > 1:
                step = 0  # whether they share a step depends on the model calls between them
            session.start(module, trainer.optimizers, step)

        def on_train_end(self, trainer: Any, module: Any) -> None:
            session.stop(None)

        def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
            session.stop(exception)

    return TrainprobeCallback()


def mindspore(job: str, folder: str | os.PathLike[str], **options: Any) -> Any:
    """A callback for MindSpore's `Model.train`.

    Args:
        job: "monitor" or "record".
        folder: Where the run is stored.
        options: The keywords of that function.
    """
    frameworks.MINDSPORE.require()
    session = _Session(job, folder, options)

    class TrainprobeCallback(import_module("mindspore.train").Callback):  # type: ignore[misc]
        def on_train_begin(self, run_context: Any) -> None:
            given = run_context.original_args()
            # Without a loss function, the network is the user's own Cell for a whole step.
            optimizer = given.get("optimizer") or getattr(given.network, "optimizer", None)
            session.start(given.network, optimizer, given.get("cur_step_num") or 0)

        def on_train_end(self, run_context: Any) -> None:
            session.stop(None)

        def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
            session.stop(error)

    return TrainprobeCallback()
