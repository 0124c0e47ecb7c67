"""Chooses the call to reproduce, and has a worker write its script."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainprobe.replay import ledger, standards
from trainprobe.replay.checking import Options, check_run, run_identity
from trainprobe.replay.jobs import Job
from trainprobe.replay.workers import replay_all
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Outcome
from trainprobe.schema.run import Run


def script_files(path: Path) -> tuple[Path, Path]:
    """The script that `-o` names, and the file of its tensors."""
    path = path / "repro.py" if path.is_dir() or not path.suffix else path
    if path.suffix != ".py":
        raise TrainprobeError(f"{path} is to be a script: give a name that ends in .py.")
    return path, path.with_suffix(".safetensors")


def find_culprit(run: Run, options: Options) -> Outcome:
    """Goes on from an earlier check of the run, and on its device unless another is named."""
    settings, folder = options.settings, Path(options.settings.folder)
    if (folder / ledger.FILE).exists():
        earlier = ledger.read_ledger(folder)[0]
        # Modules are never imported because a file names them.
        if (earlier.started, earlier.imports) == (run_identity(run), settings.imports):
            device, perturb = settings.device or earlier.device, settings.perturb or earlier.perturb
            options.settings = replace(settings, device=device, perturb=perturb)
            options.resume = (device, perturb) == (earlier.device, earlier.perturb)
    return check_run(run, options)


def reproduce(run: Run, job: Job, options: Options, path: Path, shrink: bool) -> dict[str, Any]:
    step = run.processes[job.rank].step(job.step)
    where = f"call {job.call} of step {job.step} in {run.path}"
    if not 0 <= job.call < len(step.calls) or not standards.computes(step.signature(job.call)):
        raise TrainprobeError(
            f"{where} is not an operator that computes. "
            "Choose one from `trainprobe show RUN --module '*'`, and give it with --call."
        )
    signature = step.signature(job.call)
    reason = standards.exemption(signature)
    if not reason:
        settings = replace(options.settings, script=str(path), shrink=shrink)
        (reply,) = replay_all(settings, [job], 1, options.timeout)
        reason = "" if reply.check.result in ("passed", "failed") else reply.check.reason
    if reason:
        raise TrainprobeError(f"cannot reproduce {signature.name}, {where}: {reason}.")
    return {
        "script": str(path),
        "op": signature.name,
        "rank": job.rank,
        "step": job.step,
        "call": job.call,
        "device": reply.device,
        "inputs": reply.inputs,
        "shapes": [list(shape) for shape in reply.shapes],
        "fails": reply.check.result == "failed",
        "error": reply.check.error,
        "reason": reply.check.reason,
    }
