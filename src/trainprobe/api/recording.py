"""The public face of recording. A framework is imported only when a recording starts."""

import os
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trainprobe.api.session import Session
from trainprobe.capture import frameworks
from trainprobe.capture import options as parse
from trainprobe.capture.options import Numbers, Options, Patterns
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path

if TYPE_CHECKING:
    from trainprobe.formats.parallel import GivenLayout
    from trainprobe.report.verdict import Verdict
    from trainprobe.schema.parallel import ParallelLayout

_LAST_FIRST_STEP = 10**18


class Recorder:
    """What `record` returns: a context manager, inside which the training is recorded."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __enter__(self) -> "Recorder":
        self._session.open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.close(error)

    @property
    def verdict(self) -> "Verdict | None":
        """With `against` or `watch`: what has been found so far."""
        supervisor = self._session.supervisor
        return supervisor.verdict if supervisor else None

    def step(self) -> None:
        """End the present step. After the first call, optimizers no longer end steps."""
        self._session.step()

    def save(self, name: str, value: Any) -> None:
        """Keep any nested value in full, and the gradients of the tensors in it."""
        if self._session.recorder is not None:
            self._session.recorder.save(name, value)

    def batch(self, value: Any) -> None:
        """Mark data that is not passed to the model, such as labels, as part of the batch.

        With `save_start` it is saved; with `start_from` its tensors are overwritten in place.
        """
        if self._session.recorder is not None:
            self._session.recorder.batch(value)


def session_of(recorder: Recorder) -> Session:
    return recorder._session


def record(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    depth: str = "operators",
    steps: Numbers = None,
    first_step: int = 0,
    every: int = 1,
    on_request: int = 0,
    ranks: Numbers = None,
    modules: Patterns = None,
    operators: Patterns = None,
    scope: Iterable[str] | None = None,
    phases: Patterns = None,
    values: str = "all",
    tokens: Numbers = None,
    tensors: bool | Patterns = False,
    tensor_budget: int | str = "10GB",
    per_token: bool = False,
    probe: bool = False,
    overwrite: bool = False,
    check: bool = False,
    against: str | os.PathLike[str] | None = None,
    stop: bool = False,
    watch: int = 0,
    window: int | None = None,
    dropout: bool = True,
    random_on_cpu: bool = False,
    save_start: bool = False,
    start_from: str | os.PathLike[str] | None = None,
    save_lockstep: int = 0,
    lockstep: str | os.PathLike[str] | None = None,
    widen: Patterns = None,
    on_cpu: Patterns = None,
    inputs_from: str | os.PathLike[str] | None = None,
    inputs_of: Patterns = None,
    inside_compiled: bool = False,
    layout: "GivenLayout | None" = None,
) -> Recorder:
    """Record what runs inside the `with` block into `folder`. All ranks pass the same folder.

    Args:
        model: A module or Cell, a list of them, or None to take every model that is called.
        folder: Where the run is stored. It is made if it is missing.
        depth: "operators", "modules", or "structure" (calls and shapes, no values).
        steps: Steps to record, from 0: `3`, `"4-6"`, `[0, "10-"]`.
        first_step: The number of the first step, for a run that resumes from a checkpoint.
        every: Of those, record only the steps whose number is a multiple of this.
        on_request: Record so many steps whenever a file `record` appears in `folder`, or the
            process gets SIGUSR2. Without `steps`, `every` or `watch`, record no others.
        ranks: Ranks to record, written like `steps`.
        modules: Record only inside modules whose path matches, such as `"blocks.*.attn"`.
        operators: Record only operators that match, such as `"mm"` or `"aten.*norm*"`.
        scope: Two patterns: record from the call that matches the first to the second.
        phases: Any of "input", "parameter", "forward", "backward" and "optimizer".
        values: Fingerprint "all" values, or only calls' "inputs" or "outputs".
        tokens: Which model calls of each step to record, from 0. For generation.
        tensors: Save full tensors: all, or those of matching modules, operators and parameters.
        tensor_budget: The most that one rank may spend on saved tensors.
        per_token: Keep a sketch of each token or sample at modules' edges, to compare runs that
            batch, pad, pack or decode the same work differently.
        probe: Call each model a few more times with changed inputs, so that `diagnose` can tell
            whether later tokens, padding or other samples leak. The training stays as it is.
        overwrite: Replace a run that is already in `folder`.
        check: Recompute each operator in float64, and store the error that it added. Slow.
        against: A reference run to compare each step with. At the first real divergence, the
            verdict is printed and the tensors around the culprit are saved.
        stop: With `against`, then also raise DivergenceError.
        watch: Store only the steps around the first so many harmful NaNs or Infs, with tensors.
        window: With `watch`, how many steps before each of them to store: 2.
        dropout: False turns all dropout off. This and the options below change the training.
        random_on_cpu: Draw all random numbers on the CPU, so that devices get the same ones.
        save_start: Save the first weights and every batch, for another run's `start_from`.
        start_from: Overwrite the first weights and every batch with that run's.
        save_lockstep: Save sampled tokens and routing choices, and every so many steps the weights
            and the optimizer's state, for another run's `lockstep`. This alone changes nothing.
        lockstep: Replay that run's choices, and take over the weights and state that it saved.
        widen: Compute matching modules and operators in the next higher precision, and round back.
        on_cpu: Compute matching modules and operators on the CPU.
        inputs_from: A reference run that has saved the inputs of the modules in `inputs_of`.
        inputs_of: Modules that get the reference's inputs, so that error cannot accumulate.
        inside_compiled: Record the modules inside compiled code too, which may change its fusion.
        layout: How the job is spread over ranks, where DDP, FSDP2 and DTensor do not say it:
            `"tensor=2,pipeline=2"`, a dictionary or a file. For comparing across layouts.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TrainprobeError("the second argument must be a folder. Call record(model, folder).")
    if isinstance(tensors, bool):
        tensors = "*" if tensors else None
    options = Options(
        depth=parse.parse_choice("depth", depth, parse.DEPTHS),
        steps=parse.parse_numbers("steps", steps),
        first_step=parse.parse_count("first_step", first_step, 0),
        every=parse.parse_count("every", every, 1),
        on_request=parse.parse_count("on_request", on_request, 0),
        ranks=parse.parse_numbers("ranks", ranks),
        tokens=parse.parse_numbers("tokens", tokens),
        modules=parse.parse_patterns("modules", modules),
        operators=parse.parse_patterns("operators", operators),
        scope=parse.parse_scope(scope),
        phases=parse.parse_phases(phases),
        values=parse.parse_choice("values", values, parse.SIDES),
        tensors=parse.parse_patterns("tensors", tensors),
        tensor_budget=parse.parse_size("tensor_budget", tensor_budget),
        per_token=bool(per_token),
        probe=bool(probe),
        overwrite=overwrite,
        check=bool(check),
        against=None if against is None else _absolute(against),
        stop=stop,
        watch=parse.parse_count("watch", watch, 0),
        window=parse.parse_count("window", 2 if window is None else window, 1),
        dropout=dropout,
        random_on_cpu=random_on_cpu,
        save_start=save_start,
        start_from=None if start_from is None else _absolute(start_from),
        save_lockstep=parse.parse_count("save_lockstep", save_lockstep, 0),
        lockstep=None if lockstep is None else _absolute(lockstep),
        widen=parse.parse_patterns("widen", widen),
        on_cpu=parse.parse_patterns("on_cpu", on_cpu),
        inputs_from=None if inputs_from is None else _absolute(inputs_from),
        inputs_of=parse.parse_patterns("inputs_of", inputs_of),
        inside_compiled=bool(inside_compiled),
        layout=None if layout is None else _layout(layout),
    )
    if bool(options.inputs_of) != (inputs_from is not None):
        raise TrainprobeError(
            "inputs_from and inputs_of need each other: give the reference run (--inputs-from) "
            "and the modules that get its inputs (--inputs-of)."
        )
    if check and options.widen:
        raise TrainprobeError(
            "check and widen cannot be combined: widened operators do not compute from the "
            "inputs that a check sees. Record one run with each."
        )
    if check and options.depth != "operators":
        raise TrainprobeError("check needs depth='operators'. Leave out depth, or check.")
    if probe and options.depth != "operators":
        raise TrainprobeError("probe needs depth='operators'. Leave out depth, or probe.")
    if per_token and options.depth == "structure":
        raise TrainprobeError("per_token needs values. Leave out depth='structure', or per_token.")
    if save_lockstep and lockstep is not None:
        raise TrainprobeError(
            "save_lockstep is for the reference and lockstep for the suspect. Give each run one."
        )
    if (save_lockstep or lockstep is not None) and options.depth != "operators":
        raise TrainprobeError("lockstep needs depth='operators' in both runs. Leave out depth.")
    if options.first_step > _LAST_FIRST_STEP or options.steps.ends_before(options.first_step):
        raise TrainprobeError(
            f"no step to record comes after first_step={first_step}. Steps count from it on: "
            "give their own numbers."
        )
    if stop and against is None:
        raise TrainprobeError("stop needs a reference: give against=FOLDER (--against) too.")
    if window is not None and not watch:
        raise TrainprobeError("window needs watch: give watch=N (--watch) too, or leave it out.")
    if watch and against is not None:
        raise TrainprobeError("watch and against cannot be combined. Choose one of them.")
    references = options.against, options.start_from, options.inputs_from, options.lockstep
    if _absolute(folder).resolve() in (each and each.resolve() for each in references):
        raise TrainprobeError(f"{folder} is the reference. Record into another folder.")
    return Recorder(Session(model, _absolute(folder), options))


def seed_everything(seed: int = 0, *, deterministic: bool = True) -> None:
    """Seed Python, NumPy and the imported frameworks. Call it before the model is built.

    Args:
        seed: The same in both runs of a comparison.
        deterministic: Also ask for deterministic kernels, which may be slower.
    """
    for framework in frameworks.in_use():
        framework.backend().seed_everything(seed, deterministic)


def save_setup(
    folder: str | os.PathLike[str],
    model: Any = None,
    optimizer: Any = None,
    *,
    batch: Any = None,
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
) -> None:
    """Keep this process's configuration for `trainprobe diff-config`, without recording anything.

    Call it just before the training loop. All ranks pass the same folder.

    Args:
        folder: Where the configuration is stored.
        model: A module or a list of them, whose weights are fingerprinted.
        optimizer: An optimizer or a list of them.
        batch: The first batch: a tensor, or any nested value.
        files: Launch scripts, and configuration files that the command line does not name.
    """
    frameworks.TORCH.require()
    from trainprobe.capture.torch.config import save_snapshot
    from trainprobe.capture.torch.models import as_models

    if not isinstance(folder, str | os.PathLike):
        raise TrainprobeError(
            "the first argument must be a folder. Call save_setup(folder, model)."
        )
    paths = [files] if isinstance(files, str | os.PathLike) else files
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    save_snapshot(
        _absolute(folder),
        as_models(model) or (),
        [each for each in optimizers if each is not None],
        batch,
        [_absolute(path) for path in paths],
    )


def _absolute(path: str | os.PathLike[str]) -> Path:
    return user_path(path).absolute()  # the script may change its directory


def _layout(given: "GivenLayout") -> "ParallelLayout":
    from trainprobe.formats.parallel import read_layout

    return read_layout(given)
