"""`assert_equivalent`: records two calls into a temporary folder, and compares them."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.compare.differences import RUNS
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


class _Called(NamedTuple):
    names: list[str]  # of the outputs
    shapes: list[tuple[int, ...]]
    gradients: set[str]  # the arguments that got one
    learns: list[bool]  # for each output
    written: list[str]  # the arguments that it has changed, and not returned
    weights: list[Any]  # `ByValue`


class _Plan(NamedTuple):
    arguments: tuple[Any, Any]
    options: Options
    learning: set[str]  # the arguments that get gradients
    opens_objects: bool  # among the outputs
    short: Any  # the dtype in which weights are recognised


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
        theirs, ours = _call_both((reference, suspect), arguments, folders)
        outcome = compare_runs(open_run(folders[0]), open_run(folders[1]), Comparing()).outcome
    notes = [
        f"only the suspect writes to {name}" for name in ours.written if name not in theirs.written
    ]
    culprit = outcome.culprit and _without_a_run(outcome.culprit)
    outcome = replace(outcome, culprit=culprit, notes=(*outcome.notes, *notes))
    verdict, mismatch = Verdict(outcome), _mismatch(theirs, ours)
    if verdict.passed and not mismatch:
        return verdict
    error = AssertionError(
        "\n".join(filter(None, [mismatch, "" if verdict.passed else str(verdict)]))
    )
    error.verdict = verdict  # type: ignore[attr-defined]
    raise error


def _call_both(
    subjects: Sequence[Callable[..., Any]], arguments: tuple[Any, Any], folders: tuple[Path, Path]
) -> tuple[_Called, _Called]:
    """All that may count is tried first, and what one side cannot give is then left out."""
    import torch

    from trainprobe.capture.torch.trial_call import (
        TrialCall,
        arguments_of,
        learning_arguments,
        masks_among,
    )

    models, names = [], dict[int, str]()
    for subject in subjects:
        if isinstance(subject, torch.nn.Module):
            models.append(subject)
        else:
            with TrialCall(subject) as rehearsal:
                models.append(rehearsal.rehearse(*arguments, names))
    weights = [each for model in models for each in model.parameters()]
    is_apart = len({each.device for each in weights}) > 1
    short = torch.half if any(each.dtype == torch.half for each in weights) else torch.bfloat16
    given = arguments_of(*arguments)
    learning, constant = learning_arguments(
        given, {x for each in subjects for x in masks_among(each, given)}
    )
    options = Options(is_brief=True, random_on_cpu=is_apart, overwrite=True)
    plan = _Plan(arguments, options, learning, True, short)
    while True:
        try:
            theirs = _call(models[0], folders[0], plan, None)
            ours = _call(models[1], folders[1], plan, theirs)
        except RuntimeError:  # such as running statistics, which must not have gradients
            if not plan.learning & constant:
                raise
            plan = plan._replace(learning=plan.learning - constant)
            continue
        lone = constant & (theirs.gradients ^ ours.gradients)
        masks = {name for name in lone if given[name].ndim > 1 and given[name].all()}
        opens = plan.opens_objects and theirs.shapes == ours.shapes  # one may return its cache
        if not masks and opens == plan.opens_objects:
            return theirs, ours
        plan = plan._replace(learning=plan.learning - masks, opens_objects=opens)


def _call(model: Any, folder: Path, plan: _Plan, reference: _Called | None) -> _Called:
    import torch

    from trainprobe.capture.torch.trial_call import TrialCall, direction, leaves_of, state_of
    from trainprobe.capture.torch.weight_order import by_value

    with TrialCall(model) as trial, torch.enable_grad():
        args, kwargs, tensors, leaves = trial.arguments(*plan.arguments, plan.learning)
        states = {name: state_of(each) for name, each in tensors.items()}
        with Recorder(Session(model, folder, plan.options)) as run:
            result = model(*args, **kwargs)
            found = leaves_of("output", result, plan.opens_objects)
            found = found if found.tensors else leaves_of("output", result, open_objects=True)
            named = dict(zip(found.names, found.tensors, strict=True))
            names = reference.names if reference and set(reference.names) == set(named) else named
            outputs = [trial.apart(named[name]) for name in names]
            # By their order, since one side may return a tuple and the other a dictionary.
            run.save("output", outputs or result)
            numbers = [
                each
                for each in leaves_of("output", result).scalars.values()
                if type(each) in (bool, int, float)
            ]
            if numbers and outputs:
                run.save("numbers", numbers)
            written = [
                name
                for name, each in tensors.items()
                if state_of(each) != states[name] and not any(each is x for x in found.tensors)
            ]
            for name in reference.written if reference else written:
                run.save(f"{name} after the call", tensors[name].detach())
            with trial.unrecorded():
                directions = [direction(each, number) for number, each in enumerate(outputs)]
            trial.backward(outputs, directions)
            gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
            for name, gradient in gradients.items():
                run.save(f"the gradient of {name}", gradient)
        return _Called(
            list(names),
            [tuple(each.shape) for each in outputs],
            set(gradients),
            [each.requires_grad for each in outputs],
            written,
            by_value(list(model.parameters()), plan.short),
        )


def _mismatch(theirs: _Called, ours: _Called) -> str:
    from trainprobe.capture.torch.weight_order import are_misplaced

    if theirs.shapes != ours.shapes:
        there, here = ([list(each) for each in own.shapes] for own in (theirs, ours))
        return f"the outputs have the shapes {here} in the suspect, and {there} in the reference"
    for name in sorted(theirs.gradients ^ ours.gradients):
        return f"{name} gets a gradient only in the {RUNS[name in ours.gradients]}"
    for number, learns in enumerate(zip(theirs.learns, ours.learns, strict=True)):
        if learns[0] != learns[1]:
            return f"output[{number}] requires a gradient only in the {RUNS[learns[1]]}"
    if are_misplaced(theirs.weights, ours.weights):
        return "the weights that are fused or transposed get the gradients of other elements"
    return ""


def _without_a_run(culprit: Culprit) -> Culprit:
    """There is no folder to look into afterwards."""
    return replace(culprit, call=NONE, save_with="")
