"""Runs PyTorch's own operator samples (OpInfo) unrecorded, natively and under the Python twin.

    pip install expecttest hypothesis
    python benchmarks/twins.py [--types float32 complex64] [--samples N] [--every N] [name ...]

It lists each operator for which the native recorder changes a bit of a result, a gradient or a
tangent; records anything else than its twin does on the same route; or gives a run that does not
pass against the twin's. Exits with 1 if there is one.
"""

import argparse
import itertools
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map

import trainprobe
from trainprobe.api.session import open_session
from trainprobe.capture.torch import unseen_kernels
from trainprobe.capture.torch.native_check import spelled_out
from trainprobe.capture.torch_base import private
from trainprobe.store.reader import open_run


class _Idle(_python_dispatch.TorchDispatchMode):
    """Hands each operator on to the native recorder, or to the twin if it has a subclass."""

    stays_lowest = supports_higher_order_operators = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with ExitStack() as undo:
            if (is_copy := private.is_shallow_copy(func)) or types:
                undo.enter_context(private.native_recorder_off())
            if (
                types
                and not is_copy
                and (session := open_session())
                and session.recorder._interception
            ):
                undo.enter_context(session.recorder._interception.in_mode())
            undo.enter_context(private.lazy_conjugates_resolved())
            return private.entry_point(func)(*args, **kwargs or {})

    # No source line of the program, as which it would be recorded.
    __torch_dispatch__.__code__ = __torch_dispatch__.__code__.replace(co_filename="<frozen idle>")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def routes_of_a_mode() -> Iterator[None]:
    """PyTorch takes other routes through some operators under any dispatch mode. This starts one,
    and keeps the native recorder from handing over to its twin for that."""
    routing = torch._C.DispatchKeySet(private.NATIVE_KEYS[1])
    wrappers = (*unseen_kernels._WRAPPERS, "<frozen idle>", private.__file__)
    original = torch.Tensor._make_subclass

    def make_subclass(*args, **kwargs):
        with private.native_recorder_off():  # it lifts all modes, so the twin sees no `detach`
            return original(*args, **kwargs)

    with (
        mock.patch.object(torch.Tensor, "_make_subclass", staticmethod(make_subclass)),
        mock.patch.object(unseen_kernels, "_WRAPPERS", wrappers),
        torch._C._ExcludeDispatchKeyGuard(routing),
        _Idle(),
    ):
        yield


@contextmanager
def _memory_filled() -> Iterator[None]:
    """Or uninitialised memory would differ from run to run."""
    was_on = torch.are_deterministic_algorithms_enabled()
    private.use_deterministic_kernels(True, True)
    try:
        yield
    finally:
        private.use_deterministic_kernels(was_on, was_on)


@contextmanager
def recorder(name: str, same_routes: bool = False) -> Iterator[None]:
    """`name` is "native" or "python"."""
    routes = routes_of_a_mode if same_routes and name == "native" else nullcontext
    with mock.patch.dict(os.environ, TRAINPROBE_RECORDER=name), _memory_filled(), routes():
        yield


def first_difference(native: Path, twin: Path) -> str:
    """Empty if two runs hold the same records, but for the twin's note on changed gradients."""

    def records(folder: Path) -> Iterator:
        for rank, process in open_run(folder).processes.items():
            yield rank, process.problem, process.step_numbers
            for number in process.step_numbers:
                spelled = spelled_out(process.step(number))
                yield from (each for each in spelled if getattr(each, "topic", "") != "changed")

    for own, twins in itertools.zip_longest(records(native), records(twin)):
        if own != twins and repr(own) != repr(twins):  # a NaN is not equal to itself
            parts = (
                zip(own, twins, strict=True)
                if type(own) is type(twins) is tuple
                else [(own, twins)]
            )
            return "".join(f"{a}\ninstead of {b}\n" for a, b in parts if a != b) + f"in {own}"
    return ""


def _bits(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    with private.unobserved():
        dense = value.detach().to_dense().resolve_conj().resolve_neg()
        return (
            dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).tolist()
        )


def _run(info, sample, tangents: bool) -> list:
    def copy(value: object) -> object:
        if not isinstance(value, torch.Tensor) or not value.requires_grad:
            return value.clone() if isinstance(value, torch.Tensor) else value
        value = value.detach().clone()
        return forward_ad.make_dual(value, value.cos()) if tangents else value.requires_grad_()

    found = []
    torch.manual_seed(0)
    # Some samples are refused by PyTorch itself.
    with suppress(Exception), forward_ad.dual_level() if tangents else nullcontext():
        first, args, kwargs = given = tree_map(copy, (sample.input, sample.args, sample.kwargs))
        found += tree_leaves(info(first, *args, **kwargs))
        results = [each for each in found if isinstance(each, torch.Tensor)]
        if tangents:
            found += [forward_ad.unpack_dual(each).tangent for each in results]
        else:
            tracked = [each for each in results if each.requires_grad]
            torch.autograd.backward(tracked, [torch.randn_like(each) for each in tracked])
            found += [getattr(each, "grad", None) for each in tree_leaves(given)]
    return list(map(_bits, found))


def faults_of(info, dtype: torch.dtype, count: int) -> dict[str, str]:
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype), count))
    if dtype in info.supported_backward_dtypes("cpu") and info.supports_autograd:
        samples += itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=True), count)

    def work(folder: Path | None, name: str = "native", same_routes: bool = False) -> list:
        recording = trainprobe.record([], folder) if folder else nullcontext()
        with recorder(name, same_routes), recording:
            ways = (False, True) if info.supports_forward_ad else (False,)
            return [_run(info, sample, tangents) for sample in samples for tangents in ways]

    plain, faults = work(None), {}
    if not samples or work(None) != plain:
        return {"left out": "it has no samples, or differs from itself"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ways = ("own", "native", False), ("twin", "python", False), ("routed", "native", True)
        own, twin, _ = (work(folder / run, name, same) for run, name, same in ways)
        if own != plain:
            faults["bits"] = "they differ from the unrecorded ones"
        if twin != plain:
            faults["the twin's bits"] = "they differ from the unrecorded ones"
        if difference := first_difference(folder / "routed", folder / "twin"):
            faults["records"] = difference
        verdict = trainprobe.compare(folder / "twin", folder / "own")
        if not verdict.passed and trainprobe.compare(folder / "twin", folder / "twin").passed:
            faults["verdict"] = str(verdict)
    return faults


def main() -> int:
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--types", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=4, help="for each operator")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth operator")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts: Counter[str] = Counter()
    chosen = [info for info in op_db if info.name in args.names] or op_db[:: args.every]
    for info, name in itertools.product(chosen, args.types):
        if (dtype := getattr(torch, name)) in info.supported_dtypes("cpu"):
            faults = faults_of(info, dtype, args.samples)
            counts.update(["tried", *faults])
            for kind, text in faults.items():
                print(f"{info.full_name} in {name}, {kind}: {text[:700]}", flush=True)
    print(", ".join(f"{kind} {count}" for kind, count in counts.items()))
    return int(any(counts[kind] for kind in ("bits", "records", "verdict")) or not counts)


if __name__ == "__main__":
    sys.exit(main())
