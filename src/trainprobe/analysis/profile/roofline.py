"""How near each operator, and the whole step, comes to the device's peak."""

from typing import Any

from trainprobe.analysis.profile.costs import Forms
from trainprobe.analysis.profile.peaks import Peak

_LISTED = 200


def roofline(forms: Forms, steps: int, step_us: float, peak: Peak) -> dict[str, Any] | None:
    """For a mean step. A share is the least time that the device allows, over the time taken."""
    rows: list[dict[str, Any]] = []
    flop = moved = least = uncounted = 0.0
    is_rated = True
    for form, (count, time) in forms.items():
        if form.flop is None:
            uncounted += time / steps
        if not (time and (form.flop or form.bytes)):
            continue
        work, size = (count * (each or 0) for each in (form.flop, form.bytes))
        tflops = peak.tflops(form.dtype)
        arithmetic = work / tflops / 1e6 if tflops else 0.0
        memory = size / peak.memory / 1e3 if peak.memory else 0.0
        is_known = bool(tflops if work else peak.memory)
        flop, moved, least = flop + work, moved + size, least + arithmetic
        is_rated &= is_known or not work
        rows.append(
            {"operator": form.operator, "shapes": form.shapes, "dtype": form.dtype}
            | {"calls": count / steps, "time_us": time / steps, "flop": work / steps}
            | {"bytes": None if form.bytes is None else size / steps}
            | {"tflops": work / time / 1e6, "gb_per_s": size / time / 1e3}
            | {"bound": ("compute" if arithmetic >= memory else "memory") if is_known else None}
            | {"share_of_peak": max(arithmetic, memory) / time if is_known else None}
        )
    if not (rows and step_us):
        return None
    is_rated &= uncounted < step_us / 20
    return {
        "flop": flop / steps,
        "bytes": moved / steps,
        "tflops": flop / steps / step_us / 1e6,
        "share_of_peak": least / steps / step_us if is_rated and flop else None,
        "uncounted_us": uncounted,
        "peak": {name: value or None for name, value in peak._asdict().items()},
        "operators": sorted(rows, key=lambda row: -row["time_us"])[:_LISTED],
    }
