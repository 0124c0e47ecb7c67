"""Runs a call again under small changes. A result may move only as its conditioning explains."""

from dataclasses import replace

import msgspec
import numpy as np

from trainprobe.numerics.elements import as_real
from trainprobe.replay import standards
from trainprobe.replay.conditioning import widened
from trainprobe.replay.examination import (
    Examination,
    against_reference,
    examine,
    repeatability,
    verdict,
)
from trainprobe.replay.invocation import (
    Array,
    CannotRunError,
    Invocation,
    Kernel,
    Results,
    fitted,
    takes_own_results,
)
from trainprobe.schema.dtypes import is_discrete, roundoff

_REPEATS = 8
_FAR = 32  # a slope is measured over this many roundoffs, where the result's own are negligible
_TITLES = {
    "precision": "against the next higher precision",
    "noise": "with noise added",
    "bit": "with last bits flipped",
    "swap": "with the first and last values swapped",
    "repeat": "",
    "cpu": "against the CPU",
}


def perturbed(kernel: Kernel, call: Invocation, actual: Results, mode: str) -> Examination | None:
    """None if the mode has nothing to say of this call."""
    try:
        if mode == "repeat":
            return repeatability(kernel, call, actual, _REPEATS, strict=True)
        if mode in ("precision", "cpu"):
            found = _second_opinion(kernel, call, actual, mode)
        else:
            found = _on_other_inputs(kernel, call, actual, mode)
    except CannotRunError:
        return None
    if found is None or found.check.result not in ("passed", "failed"):
        return None
    reason = found.check.reason and f"{_TITLES[mode]}, {found.check.reason}"
    return replace(found, check=msgspec.structs.replace(found.check, reason=reason))


def _second_opinion(
    kernel: Kernel, call: Invocation, actual: Results, mode: str
) -> Examination | None:
    if mode == "cpu":
        other = None if call.device == "cpu" else kernel.run(call.on("cpu"))
    else:
        wider = kernel.run(call, wider=True).items()
        other = {k: v for k, v in wider if k in actual and v.itemsize > actual[k].itemsize}
    return against_reference(kernel, call, actual, other) if other else None


def _on_other_inputs(
    kernel: Kernel, call: Invocation, actual: Results, mode: str
) -> Examination | None:
    # Scales, step counts and flags are settings, which have no neighbouring values.
    arrays = {s: a for s, a in call.floats().items() if a.size > 1 and a.dtype.kind != "c"}
    if not arrays or (kernel.needs_real_results and takes_own_results(call)):
        return None
    chance = np.random.default_rng(0)

    def variant(way: str, roundoffs: int) -> Invocation:
        new = {slot: _changed(array, way, chance, roundoffs) for slot, array in arrays.items()}
        return call.with_arrays({s: fitted(a, call.inputs[s].strides) for s, a in new.items()})

    changed = variant(mode, 2)
    moved = kernel.run(changed)
    found = examine(kernel, changed, moved, repeats=0)
    if found.check.result != "unchecked" or mode == "swap":
        return found
    far = kernel.run(variant("noise", _FAR))
    return _by_its_own_slope(actual, moved, far, standards.standard_of(call))


@np.errstate(all="ignore")
def _changed(array: Array, mode: str, chance: np.random.Generator, roundoffs: int) -> Array:
    flat, wide = array.reshape(-1).copy(), widened(array).reshape(-1)
    if mode == "swap":
        flat[[0, -1]] = flat[[-1, 0]]
        return flat.reshape(array.shape)
    if mode == "bit":
        bits = flat.view(f"u{flat.itemsize}")
        bits ^= 1
    else:
        steps = chance.choice([-roundoffs, roundoffs], flat.size) * roundoff(array.dtype.name)
        flat = (wide * (1 + steps)).astype(array.dtype)
    # Zeros and infinities are structure, and nothing may overflow.
    keep = (wide == 0) | ~np.isfinite(wide) | ~np.isfinite(widened(flat))
    flat[keep] = array.reshape(-1)[keep]
    return flat.reshape(array.shape)


@np.errstate(all="ignore")
def _by_its_own_slope(actual: Results, near: Results, far: Results, standard: str) -> Examination:
    """Without a reference, a smooth operator moves 16 times as far for a step 16 times as large.
    One that moves as far for both is amplifying its own rounding."""
    for name, array in actual.items():
        if is_discrete(array.dtype.name) or array.size < 64 or near[name].shape != array.shape:
            continue
        base = as_real(widened(array))
        small, large = (
            np.linalg.norm(as_real(widened(other[name])) - base) / np.linalg.norm(base)
            for other in (near, far)
        )
        if large / 2 + _FAR * roundoff(array.dtype.name) < small < np.inf:
            reason = f"its result moves by {small:.1e}, and by {large:.1e} for 16 times the change"
            return verdict("failed", reason, standard, float(small))
    return verdict("unchecked", "")
