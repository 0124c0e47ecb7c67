"""What the suites share: the labels of a case, and how its sides are built.

    model, step = CASES[name].build("reference")    # or "suspect", or "control"
    loss = step()                                   # may run several optimizer steps

"control" is the suspect without its fault. "control:fp64" overrides a side's precision, to
check that it equals the reference. Build anew for every run. Cases with `world_size == 2` need
an initialised gloo process group.
"""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, Callable[[], Tensor]]


@dataclass(frozen=True)
class Case:
    name: str
    kind: str  # "fault" | "nan" | "benign"
    build: Callable[[str], Built]
    culprit_module: str | None
    culprit_phase: str | None
    world_size: int
    note: str
    source: str | None
    precision: str = "fp32"  # of the suspect
    culprit_rank: int | None = None  # None: every rank
    also: tuple[tuple[str, str], ...] = ()  # other fair (module, phase) answers
    causes: tuple[str, ...] = ()  # fair kinds of cause


class Setup:
    """One side of a pair: a precision and a set of switches, tested with `in`."""

    def __init__(self, precision: str, switches: set[str]):
        self.precision, self.switches = precision, switches

    def __contains__(self, switch: str) -> bool:
        return switch in self.switches

    @property
    def dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp64": torch.float64}.get(self.precision, torch.float32)

    def autocast(self):
        dtype = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}.get(self.precision)
        return torch.autocast("cpu", dtype=dtype) if dtype else nullcontext()


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Custom operators hide their insides from the dispatcher, as a backend's kernels do.
broken_kernels: set[str] = set()


@contextmanager
def backend(setup: Setup):
    broken_kernels.update(setup.switches)
    try:
        yield
    finally:
        broken_kernels.clear()


CASES: dict[str, Case] = {}


GITHUB = "https://github.com/"


def _builder(recipe, sides: dict[str, Setup]) -> Callable[[str], Built]:
    def build(side: str) -> Built:
        side, _, precision = side.partition(":")
        setup = Setup(precision or sides[side].precision, sides[side].switches)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return recipe(setup)

    return build


def faulty(
    name,
    module,
    phase,
    precision,
    recipe,
    note,
    source,
    *,
    both=(),
    changed=(),
    kind="fault",
    world_size=1,
    **labels,
):
    """`name` is the fault's switch; `both` is on for all sides, `changed` not for the reference."""
    sides = {
        "reference": Setup("fp32", {*both}),
        "control": Setup(precision, {*both, *changed}),
        "suspect": Setup(precision, {*both, *changed, name}),
    }
    build, source = _builder(recipe, sides), GITHUB + source
    CASES[name] = Case(
        name, kind, build, module, phase, world_size, note, source, precision, **labels
    )


def benign(name, precision, recipe, note, *, both=(), world_size=1):
    rewritten = Setup(precision, {*both, name})
    sides = {"reference": Setup("fp32", {*both}), "control": rewritten, "suspect": rewritten}
    build = _builder(recipe, sides)
    CASES[name] = Case(name, "benign", build, None, None, world_size, note, None, precision)
