"""Runs one dumped call forward and backward under `record(check=True)`, in a worker process."""

import importlib.util
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trainprobe.api.recording import record
from trainprobe.capture.torch_base.unwrapping import copy_to_host
from trainprobe.compat.dump_writer import copy_dump
from trainprobe.compat.pt_files import save_tensor
from trainprobe.compat.results.precheck.arguments import Arguments
from trainprobe.compat.results.precheck.calls import RESULTS, ApiCall, Half, Replayed, Way, skipped
from trainprobe.compat.results.precheck.inputs import Elements
from trainprobe.compat.results.precheck.lookup import find_api
from trainprobe.compat.results.precheck.output_metrics import UNEQUAL, measure
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD
from trainprobe.operators.entry import EXACT
from trainprobe.replay import standards
from trainprobe.replay.examination import OWN_REFERENCE
from trainprobe.replay.invocation import Array, CannotRunError
from trainprobe.replay.survey import Entry, Survey
from trainprobe.replay.torch.backend import can_run
from trainprobe.replay.torch.kernel import as_tensor
from trainprobe.replay.workers import import_module_or_file
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Check
from trainprobe.store.files import make_folder
from trainprobe.store.reader import open_run

_Results = dict[str, list[Array | None]]


@cache
def prepare(device: str, imports: tuple[str, ...]) -> str:
    """Returns the device's full name."""
    warnings.simplefilter("ignore")  # about the dumped program's use of PyTorch, not the user's
    installed = ["torch_npu"] * bool(importlib.util.find_spec("torch_npu"))
    for name in *installed, *imports:
        try:
            import_module_or_file(name)
        except (Exception, SystemExit) as error:
            raise TrainprobeError(
                f"importing {name} raised {type(error).__name__}: {error}. "
                "Name a module or a .py file that defines the device or the operators."
            ) from None
    name = device
    if device.isdigit():
        kinds = (kind for kind in ("npu", "cuda") if can_run(f"{kind}:0"))
        name = next((f"{kind}:{device}" for kind in kinds), "cpu" if device == "0" else device)
    if name.isdigit() or not can_run(name):
        raise TrainprobeError(
            f"there is no device {device!r} here. Give a number, or a name such as cpu, cuda:0 or "
            "npu:0; a plug-in device may need --import."
        )
    return name


def replay(call: ApiCall, way: Way) -> tuple[Replayed, bool]:
    """Also whether the device still works: after a fault, every later call would fail too."""
    device = prepare(way.device, way.imports)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            replayed = _replay(call, way, device, Path(scratch, "run"))
    except CannotRunError as error:
        replayed = skipped(call, str(error), error.result)
    except Exception as error:
        replayed = skipped(call, _raised("running it", error))
    replayed.device = device
    return replayed, can_run.__wrapped__(device)


def _raised(what: str, error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return (
        text
        if isinstance(error, TrainprobeError)
        else f"{what} raised {type(error).__name__}: {text}"
    )


def _replay(call: ApiCall, way: Way, device: str, folder: Path) -> Replayed:
    function, arrays = find_api(call.api), dict[int, Array]()
    elements = Elements(
        call.dump, way.saved_inputs, [way.seed, zlib.crc32(ascii(call.name).encode())]
    )
    wide = Arguments(call, elements, arrays, "cpu", wide=True)
    bench, remark = _Results(), ""
    try:
        _run(function, wide, call, bench)  # first, since a bad index must not reach the device
    except IndexError:
        raise
    except Exception as error:
        remark = _raised("there are no metrics, since on the CPU it", error)
    given, found, problem = Arguments(call, elements, arrays, device, wide=False), _Results(), ""
    tensors: dict[str, list[Any]] = {}
    with record(None, folder, check=True, tensors=way.keep_all):
        try:
            _pass_through(function, given, call, tensors)
        except Exception as error:
            problem = str(error) if isinstance(error, CannotRunError) else _raised("it", error)
    _to_host(tensors, found)
    entries = [entry for entry, _ in Survey(open_run(folder), (), ()).calls()]
    halves = {}
    for direction in call.directions:
        if direction not in found:
            halves[direction] = Half(Check(NONE, "unchecked", reason=problem))
            continue
        half = _judged([e for e in entries if (e.phase == BACKWARD) == (direction == BACKWARD)])
        if halves.get(FORWARD, half).check.reason == standards.DRAWS:
            bench = {}  # each side has drawn numbers of its own
        theirs = dict(enumerate(bench.get(direction, ())))
        results = ((i, each) for i, each in enumerate(found[direction]) if each is not None)
        half.outputs = [measure(index, each, theirs.get(index)) for index, each in results]
        half.remark = "" if theirs else remark
        halves[direction] = half if half.operator else _without_operators(half)
    if way.keep and (way.keep_all or any(h.check.result == "failed" for h in halves.values())):
        _keep(way.keep, call, folder, {"input": [*arrays.values()]}, found, bench)
    return Replayed(call.name, halves, device, elements.has_generated)


def _run(function: Callable[..., Any], given: Arguments, call: ApiCall, into: _Results) -> None:
    tensors: dict[str, list[Any]] = {}
    try:
        _pass_through(function, given, call, tensors)
    finally:
        _to_host(tensors, into)


def _to_host(tensors: dict[str, list[Any]], into: _Results) -> None:
    for direction, values in tensors.items():
        into[direction] = [copy_to_host(x) if isinstance(x, torch.Tensor) else None for x in values]


def _pass_through(
    function: Callable[..., Any], given: Arguments, call: ApiCall, into: dict[str, list[Any]]
) -> None:
    returned = function(*given.args, **given.kwargs)
    # What returns nothing, such as `__setitem__`, has written to its first argument.
    into[FORWARD] = outputs = list(_flat(given.args[:1] if returned is None else returned))
    if not call.backward:
        return
    pairs, waiting = [], list(given.gradients)
    is_aligned = len(waiting) == len(outputs)
    for index, output in enumerate(outputs):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            for at in [index] if is_aligned else range(len(waiting)):
                if (gradient := waiting[at]) is not None and gradient.shape == output.shape:
                    pairs.append((output, gradient))
                    waiting[at] = None
                    break
    if not pairs or not given.leaves:
        raise CannotRunError("the dumped gradients fit none of its results")
    results, gradients = zip(*pairs, strict=True)
    into[BACKWARD] = list(torch.autograd.grad(results, given.leaves, gradients, allow_unused=True))


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _flat(inner)
    else:
        yield value


def _judged(entries: list[Entry]) -> Half:
    """The worst operator speaks for the call, or of those that passed the least exact."""
    unseen = Check(NONE, "unchecked", reason="one of its operators could not be checked")

    def weight(entry: Entry) -> tuple[int, float]:
        check = entry.stored or unseen
        # Index arithmetic beside a checked operator does not undo its pass.
        rank = -1 if check.reason == OWN_REFERENCE else RESULTS.index(check.result)
        return rank, check.bound or check.error

    if not entries:
        return Half(unseen)
    worst = max(entries, key=weight)
    return Half(worst.stored or unseen, worst.operator, worst.dtype, worst.job)


def _without_operators(half: Half) -> Half:
    """A view, or a gradient that is only handed on, has to equal the CPU's."""
    shares = [output.metrics.get(UNEQUAL) for output in half.outputs]
    if not shares or None in shares:
        half.check = Check(NONE, "exempt", reason="it computes no tensor")
    elif any(shares):
        half.check = Check(NONE, "exempt", reason="its result is not made from its inputs")
    else:
        half.check = Check(NONE, "passed", EXACT)
    return half


def _keep(
    folder: Path, call: ApiCall, run: Path, inputs: _Results, found: _Results, bench: _Results
) -> None:
    stem = make_folder(folder.parent, folder.name, call.file_name)
    copy_dump(run, stem)
    groups = {
        **inputs,
        **{f"{direction}.output.device": arrays for direction, arrays in found.items()},
        **{f"{direction}.output.bench": arrays for direction, arrays in bench.items()},
    }
    for group, arrays in groups.items():
        for index, array in enumerate(arrays):
            if array is not None:
                save_tensor(as_tensor(array), Path(f"{stem}.{group}.{index}.pt"))
