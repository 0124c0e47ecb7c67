"""`assert_equivalent`: records two calls into a temporary folder, and compares them."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.compare.job import Options as Comparing
from trainprobe.api.recording import Recorder
from trainprobe.api.session import Session
from trainprobe.api.verdicts import compare_runs
from trainprobe.capture import frameworks
from trainprobe.capture.options import Options
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Culprit
from trainprobe.schema.records import NONE
from trainprobe.store.reader import open_run

_SIDES = "reference", "suspect"


class _Called(NamedTuple):
    shapes: list[tuple[int, ...]]  # of the outputs
    gradients: set[str]  # the arguments that got one
    learns: list[bool]  # for each output


def assert_equivalent(
    reference: Callable[..., Any],
    suspect: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
) -> Verdict:
    """Raise AssertionError with the report, unless rounding explains every difference.

    Both are called on copies of the arguments, forward and backward. Modules, gradients and random
    state are left as they were.

    Args:
        reference: The PyTorch module or function that is trusted.
        suspect: The one in question. A module gets the arguments in its dtype and on its device.
        args: The positional arguments as a tuple, or a single one.
        kwargs: The keyword arguments.
    """
    __tracebackhide__ = True  # for pytest
    frameworks.TORCH.require()
    for name, subject in ("reference", reference), ("suspect", suspect):
        if not callable(subject) or hasattr(subject, "construct"):
            raise TrainprobeError(
                f"the {name} must be a torch.nn.Module or a function, not {type(subject).__name__}."
                " Call assert_equivalent(reference, suspect, args)."
            )
    arguments = tuple(args) if isinstance(args, tuple | list) else (args,), kwargs or {}
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as scratch:
        folders = Path(scratch, "reference"), Path(scratch, "suspect")
        devices = {str(x.device) for s in (reference, suspect) for x in _weights(s)}
        options = Options(is_brief=True, random_on_cpu=len(devices) > 1)
        theirs = _call(reference, arguments, folders[0], options)
        ours = _call(suspect, arguments, folders[1], options)
        outcome = compare_runs(open_run(folders[0]), open_run(folders[1]), Comparing()).outcome
    outcome = replace(outcome, culprit=outcome.culprit and _without_a_run(outcome.culprit))
    verdict, mismatch = Verdict(outcome), _mismatch(theirs, ours)
    if verdict.passed and not mismatch:
        return verdict
    error = AssertionError(
        "\n".join(filter(None, [mismatch, "" if verdict.passed else str(verdict)]))
    )
    error.verdict = verdict  # type: ignore[attr-defined]
    raise error


def _weights(subject: Any) -> list[Any]:
    return list(subject.parameters()) if hasattr(subject, "parameters") else []


def _call(
    subject: Callable[..., Any], arguments: tuple[Any, Any], folder: Path, options: Options
) -> _Called:
    import torch

    from trainprobe.capture.torch.trial_call import TrialCall, direction, leaves_of

    with TrialCall(subject) as rehearsal:
        model = rehearsal.rehearse(*arguments)
    with TrialCall(model) as trial, torch.enable_grad():
        args, kwargs, leaves = trial.arguments(*arguments, with_gradients=True)
        with Recorder(Session(model, folder, options)) as run:
            result = model(*args, **kwargs)
            found = leaves_of("output", result)
            found = found if found.tensors else leaves_of("output", result, open_objects=True)
            outputs = found.tensors
            # By their order, since one side may return a tuple and the other a dictionary.
            run.save("output", outputs or result)
            numbers = [each for each in found.scalars.values() if type(each) in (bool, int, float)]
            if numbers and outputs:
                run.save("numbers", numbers)
            with trial.unrecorded():
                directions = [direction(each, number) for number, each in enumerate(outputs)]
            trial.backward(outputs, directions)
            gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
            for name, gradient in gradients.items():
                run.save(f"the gradient of {name}", gradient)
        shapes = [tuple(each.shape) for each in outputs]
        return _Called(shapes, set(gradients), [each.requires_grad for each in outputs])


def _mismatch(theirs: _Called, ours: _Called) -> str:
    if theirs.shapes != ours.shapes:
        there, here = ([list(each) for each in own.shapes] for own in (theirs, ours))
        return f"the outputs have the shapes {here} in the suspect, and {there} in the reference"
    for name in sorted(theirs.gradients ^ ours.gradients):
        return f"{name} gets a gradient only in the {_SIDES[name in ours.gradients]}"
    for number, learns in enumerate(zip(theirs.learns, ours.learns, strict=True)):
        if learns[0] != learns[1]:
            return f"output[{number}] requires a gradient only in the {_SIDES[learns[1]]}"
    return ""


def _without_a_run(culprit: Culprit) -> Culprit:
    """There is no folder to look into afterwards."""
    return replace(culprit, call=NONE, save_with="")
