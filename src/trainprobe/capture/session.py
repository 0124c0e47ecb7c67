"""The public face of recording. PyTorch is imported only when a recording starts."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trainprobe.capture import options as parse
from trainprobe.capture.options import Numbers, Options, Patterns
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.capture.torch.recorder import TorchRecorder

_one_at_a_time = threading.Lock()


class Recorder:
    """What `record` returns: a context manager, inside which the training is recorded."""

    def __init__(self, model: Any, folder: Path, options: Options) -> None:
        self._model, self._folder, self._options = model, folder, options
        self._wait_for_model = False
        self._backend: TorchRecorder | None = None

    def __enter__(self) -> "Recorder":
        require_torch()
        from trainprobe.capture.torch.recorder import TorchRecorder, rank_and_world_size

        if not _one_at_a_time.acquire(blocking=False):
            raise TrainprobeError(
                f"cannot record into {self._folder}: this process is recording already. Pass all "
                "models to one record() as a list; a script that calls it needs no "
                "`trainprobe run`."
            )
        try:
            if rank_and_world_size()[0] in self._options.ranks:
                self._backend = TorchRecorder(
                    self._model, self._folder, self._options, self._wait_for_model
                )
        except BaseException:
            _one_at_a_time.release()
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        backend, self._backend = self._backend, None
        try:
            if backend is not None:
                backend.close(_describe_failure(error))
        finally:
            _one_at_a_time.release()

    def step(self) -> None:
        """End the present step. After the first call, optimizers no longer end steps."""
        if self._backend is not None:
            self._backend.step()

    def save(self, name: str, value: Any) -> None:
        """Keep any nested value in full, and the gradients of the tensors in it."""
        if self._backend is not None:
            self._backend.save(name, value)


def record(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    depth: str = "operators",
    steps: Numbers = None,
    ranks: Numbers = None,
    modules: Patterns = None,
    operators: Patterns = None,
    scope: Iterable[str] | None = None,
    phases: Patterns = None,
    values: str = "all",
    tokens: Numbers = None,
    tensors: bool | Patterns = False,
    tensor_budget: int | str = "10GB",
    overwrite: bool = False,
) -> Recorder:
    """Record what runs inside the `with` block into `folder`. All ranks pass the same folder.

    Args:
        model: A module, a list of modules, or None to take every model that is called.
        depth: "operators", "modules", or "structure" (calls and shapes, no values).
        steps: Steps to record, from 0: `3`, `"4-6"`, `[0, "10-"]`.
        ranks: Ranks to record, written like `steps`.
        modules: Record only inside modules whose path matches, such as `"blocks.*.attn"`.
        operators: Record only operators that match, such as `"mm"` or `"aten.*norm*"`.
        scope: Two patterns: record from the call that matches the first to the second.
        phases: Any of "input", "parameter", "forward", "backward" and "optimizer".
        values: Fingerprint "all" values, or only calls' "inputs" or "outputs".
        tokens: Which model calls of each step to record, from 0. For generation.
        tensors: Save full tensors: all, or those of matching modules, operators and parameters.
        tensor_budget: The most that one rank may spend on saved tensors.
        overwrite: Replace a run that is already in `folder`.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TrainprobeError("the second argument must be a folder. Call record(model, folder).")
    if isinstance(tensors, bool):
        tensors = "*" if tensors else None
    options = Options(
        depth=parse.parse_choice("depth", depth, parse.DEPTHS),
        steps=parse.parse_numbers("steps", steps),
        ranks=parse.parse_numbers("ranks", ranks),
        tokens=parse.parse_numbers("tokens", tokens),
        modules=parse.parse_patterns("modules", modules),
        operators=parse.parse_patterns("operators", operators),
        scope=parse.parse_scope(scope),
        phases=parse.parse_phases(phases),
        values=parse.parse_choice("values", values, parse.SIDES),
        tensors=parse.parse_patterns("tensors", tensors),
        tensor_budget=parse.parse_size("tensor_budget", tensor_budget),
        overwrite=overwrite,
    )
    # Absolute, because the script may change its directory.
    return Recorder(model, Path(folder).expanduser().absolute(), options)


def seed_everything(seed: int = 0, *, deterministic: bool = True) -> None:
    """Seed Python, NumPy and PyTorch on every device, and ask for deterministic kernels."""
    require_torch()
    from trainprobe.capture.torch import settings

    settings.seed_everything(seed, deterministic)


def require_torch() -> None:
    try:
        __import__("torch")
    except ImportError as error:
        raise TrainprobeError(
            f"this needs PyTorch, which cannot be imported ({error}). "
            "Install it with `pip install torch`."
        ) from None


def _describe_failure(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit):
        return ""
    if isinstance(error, SystemExit):
        return f"the program exited with {error.code!a}" if error.code else ""
    return f"the program raised {type(error).__name__}"
