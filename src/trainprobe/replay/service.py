"""Answers a worker's jobs: checks a recorded call, or writes its reproducer."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from trainprobe.capture.frameworks import Framework
from trainprobe.replay import recorded
from trainprobe.replay.examination import KEPT_FAILURES, Examination, verdict
from trainprobe.replay.invocation import CannotRunError, Invocation, Kernel
from trainprobe.replay.jobs import Job, Reply, Settings
from trainprobe.replay.replaying import replay, run_and_judge
from trainprobe.replay.shrinking import shrink
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import Signature
from trainprobe.schema.run import Run, Step


@dataclass(frozen=True)
class Backend:
    """All that differs by framework."""

    can_run: Callable[[str], bool]  # on a device; the first answer is remembered
    still_works: Callable[[str], bool]
    find_kernel: Callable[[Signature], Kernel]
    write_inputs: Callable[[Invocation, Path], None]
    write_reproducer: Callable[[Any, Examination, Path, tuple[str, ...], Job], None]
    new_checker: Callable[[], Any]  # what the framework's recorder calls, under `check=True`
    rebuild: Callable[[Step, int], tuple[Invocation, str]] = recorded.rebuild
    # Allows what the run allowed, such as TF32, and returns all that is allowed now.
    allow_precision: Callable[[tuple[str, ...]], tuple[str, ...]] = lambda recorded: recorded


def backend_of(framework: Framework) -> Backend:
    if not framework.replay_path:
        raise TrainprobeError(f"operators of {framework.title} cannot be replayed.")
    try:
        backend: Backend = pkgutil.resolve_name(framework.replay_path)
    except ImportError as error:
        raise TrainprobeError(
            f"replaying needs {framework.title}, which cannot be imported ({error}). "
            f"Install it with `pip install {framework.name}`."
        ) from None
    return backend


class Service:
    def __init__(self, settings: Settings, run: Run, backend: Backend) -> None:
        if settings.device and not backend.can_run(settings.device):
            raise TrainprobeError(
                f"there is no device {settings.device!r} here. Give one such as cpu, cuda:0 or "
                "npu:0; a plug-in device may need --import."
            )
        self._settings, self._run, self._backend = settings, run, backend
        self._step: Step | None = None
        self._device = "cpu"
        self._failed: list[str] = []

    def is_sound(self) -> bool:
        return not self._backend.can_run(self._device) or self._backend.still_works(self._device)

    def answer(self, job: Job) -> Reply:
        inputs = ""
        try:
            if self._step is None or (self._step.rank, self._step.number) != (job.rank, job.step):
                self._step = self._run.processes[job.rank].step(job.step)
            call, inputs = self._backend.rebuild(self._step, job.call)
            kernel = self._backend.find_kernel(call.signature)
            call = self._placed(call)
            if self._settings.script:
                found = self._reproduce(kernel, call, job)
            else:
                origin = self._step, job.call
                found = replay(kernel, call, inputs, self._settings, origin, self._backend.can_run)
                self._keep_inputs(found, job)
        except (CannotRunError, TrainprobeError) as error:
            found = verdict("unchecked", str(error).rstrip("."))
        except Exception as error:
            found = verdict("unchecked", f"checking it raised {type(error).__name__}: {error}")
        shapes = [each.array.shape for each in found.call.inputs.values()] if found.call else []
        error_size = found.check.error if math.isfinite(found.check.error) else 1.0
        bound = found.check.bound if math.isfinite(found.check.bound) else 0.0
        check = msgspec.structs.replace(found.check, call=job.call, error=error_size, bound=bound)
        return Reply(
            job, check, inputs, self._device, tuple(shapes if self._settings.script else ())
        )

    def _placed(self, call: Invocation) -> Invocation:
        device, can_run = self._settings.device or call.device, self._backend.can_run
        if not can_run(device) and can_run(first := device.partition(":")[0]):
            device = first  # rank 7's card, on a machine with one
        self._device = device
        reduced = self._backend.allow_precision(call.reduced_precision)
        return replace(call.on(device), reduced_precision=reduced)

    def _keep_inputs(self, found: Examination, job: Job) -> None:
        if found.check.result == "failed" and found.call and self._settings.folder:
            self._failed.append(found.call.signature.name)
            if self._failed.count(self._failed[-1]) <= KEPT_FAILURES:
                name = f"rank{job.rank}-step{job.step}-call{job.call}.safetensors"
                self._backend.write_inputs(found.call, Path(self._settings.folder, name))

    def _reproduce(self, kernel: Kernel, call: Invocation, job: Job) -> Examination:
        settings = self._settings
        if not self._backend.can_run(call.device):
            raise CannotRunError(f"there is no {call.device} here: choose one with --device")
        found = run_and_judge(kernel, call, settings.perturb)
        if found.check.result == "failed" and settings.shrink:
            like = kernel.run(found.call or call)

            def judge(smaller: Invocation) -> Examination:
                try:
                    kernel.reference(smaller, like)  # a bad index must not reach the device
                except CannotRunError:
                    return verdict("unchecked", "")
                return run_and_judge(kernel, smaller, settings.perturb)

            found = shrink(found, judge)
        if found.check.result in ("passed", "failed"):
            script = Path(settings.script)
            self._backend.write_reproducer(kernel, found, script, settings.imports, job)
        return found
