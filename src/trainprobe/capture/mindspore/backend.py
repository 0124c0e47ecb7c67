"""MindSpore's backend. A job imports only its own parts."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mindspore as ms

from trainprobe.capture.backend import (
    Backend,
    FrameworkRecorder,
    RecordingRequest,
    StartWatch,
    Weight,
)
from trainprobe.capture.mindspore import settings
from trainprobe.capture.mindspore.weights import named_weights
from trainprobe.capture.options import Options
from trainprobe.capture.patching import wrap
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.capture.config.keeper import ConfigKeeper
    from trainprobe.capture.disk import Held
    from trainprobe.capture.monitor.plan import Plan


class MindSporeBackend(Backend):
    def rank_and_world_size(self) -> tuple[int, int]:
        return settings.rank_and_world_size()

    def seed(self, seed: int, deterministic: bool) -> None:
        settings.seed_framework(seed, deterministic)

    def seed_on_import(self, seed: int, undo: ExitStack) -> None:
        def once_more(original: Any, args: Any, kwargs: dict[str, Any]) -> None:
            with suppress(RuntimeError):  # MindSpore refuses a second call, and ours was the first
                original(*args, **kwargs)

        self.seed(seed, deterministic=True)
        for home in ms, ms.device_manager:
            undo.enter_context(wrap(home, "set_deterministic", once_more))

    def check_options(self, options: Options, rank: int) -> None:
        _require_kernels(options)

    def prepare_process(self, options: Options, undo: ExitStack) -> None:
        from trainprobe.capture.mindspore.dropout import dropout_off

        _require_kernels(options)
        if not options.dropout:
            undo.enter_context(dropout_off())

    def start_recorder(self, request: RecordingRequest, undo: ExitStack) -> FrameworkRecorder:
        from trainprobe.capture.mindspore.recorder import MindSporeRecorder

        return MindSporeRecorder(request)

    def prepare_watch(self, model: Any, optimizer: Any, plan: "Plan") -> StartWatch:
        from trainprobe.capture.mindspore.monitor.watching import prepare

        return prepare(model, optimizer, plan)

    def config_keeper(self, folder: Path, rank: int) -> "ConfigKeeper":
        from trainprobe.capture.mindspore.config import Keeper

        return Keeper(folder, rank)

    def checkpoint_tensors(
        self, models: Iterable[Any], optimizers: Iterable[Any]
    ) -> tuple[list["Held"], list["Held"]]:
        from trainprobe.capture.mindspore.checkpoints import held_by

        return held_by(models, optimizers)

    def living(self) -> tuple[list[Any], list[Any]]:
        from trainprobe.capture.mindspore.checkpoints import living

        return living()

    def weights(self, model: Any) -> Iterator[tuple[str, Weight]] | None:
        return named_weights(model) if isinstance(model, ms.nn.Cell) else None


def _require_kernels(options: Options) -> None:
    from trainprobe.capture.mindspore.private import HAS_DISPATCH_MODE

    if (options.check or options.operators) and not HAS_DISPATCH_MODE:
        raise TrainprobeError(
            f"{'check' if options.check else 'operators'} cannot be honoured: MindSpore "
            f"{ms.__version__} shows no kernels. Upgrade to 2.9 or later, or record without it."
        )


BACKEND = MindSporeBackend()
