"""Replays one recorded call, in whichever way the run allows."""

from collections.abc import Callable

from trainprobe.replay import recorded
from trainprobe.replay.examination import Examination, examine, verdict, worst
from trainprobe.replay.invocation import (
    CannotRunError,
    DrawsError,
    Invocation,
    Kernel,
    takes_own_results,
)
from trainprobe.replay.jobs import Settings
from trainprobe.replay.perturbation import perturbed
from trainprobe.replay.standards import DRAWS, is_stock
from trainprobe.schema.run import Step


def replay(
    kernel: Kernel,
    call: Invocation,
    inputs: str,
    settings: Settings,
    origin: tuple[Step, int],
    can_run: Callable[[str], bool],
) -> Examination:
    """Saved results are the recorded device's own, so they can be judged on any machine."""
    results = None
    if inputs == recorded.SAVED and not settings.device:
        results = recorded.saved_results(*origin)
    elif inputs == recorded.GENERATED and kernel.needs_real_results and takes_own_results(call):
        return verdict("unchecked", "it needs its real inputs: record with check=True or tensors")
    if results is None and not can_run(call.device):
        return verdict("unchecked", f"there is no {call.device} here: choose one with --device")
    found = []
    if results is not None:
        named = {kernel.result_name(name): array for name, array in results.items()}
        found.append(examine(kernel, call, named, repeats=int(can_run(call.device))))
        if found[0].check.result == "failed" and can_run(call.device) and _draws(kernel, call):
            return verdict("exempt", DRAWS)
    if results is None or (settings.perturb and can_run(call.device)):
        found.append(run_and_judge(kernel, call, settings.perturb))
    return worst(found)


def _draws(kernel: Kernel, call: Invocation) -> bool:
    try:
        if not is_stock(call.signature):
            kernel.run(call)
    except CannotRunError as error:
        return isinstance(error, DrawsError)
    return False


def run_and_judge(kernel: Kernel, call: Invocation, modes: tuple[str, ...]) -> Examination:
    try:
        actual = kernel.run(call)
    except CannotRunError as error:
        return verdict(error.result, str(error))
    plain = examine(kernel, call, actual)
    if plain.check.result == "failed":
        return plain
    others = [found for mode in modes if (found := perturbed(kernel, call, actual, mode))]
    if any(found.check.result == "failed" for found in others):
        return worst(others)
    # A second opinion serves where there is no reference.
    return worst(others) if others and plain.check.result == "unchecked" else plain
