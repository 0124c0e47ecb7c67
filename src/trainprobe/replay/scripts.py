"""What every framework's reproducer holds. All that comes from the run goes into one literal."""

import math
import pprint
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from trainprobe.replay import ambiguity
from trainprobe.replay.examination import REPEAT, Examination
from trainprobe.replay.invocation import Array, CannotRunError, Invocation, Kernel
from trainprobe.replay.jobs import Job
from trainprobe.store.atomic import write_text

_PLACEHOLDER = "CALL: dict = {}\n"


def contents(
    kernel: Kernel,
    found: Examination,
    position: Callable[[str, Invocation], list[int] | None],
    imports: tuple[str, ...],
    job: Job,
) -> tuple[Invocation, dict[str, Any], dict[str, Array]]:
    """The call, its description but for the operator and arguments, and the arrays to store."""
    call = found.call
    if call is None:
        raise CannotRunError("it has no results to compare")
    names = call.signature.inputs
    arrays = {f"input.{names[slot]}": each.array for slot, each in call.inputs.items()}
    actual = kernel.run(call)
    results: dict[str, dict[str, Any]] = {}
    settled = ambiguity.settled(call, actual)
    for name, array in actual.items():
        comparison = found.comparisons.get(name)
        if found.check.standard == REPEAT or (comparison and settled.get(name) is array):
            results[name] = {"at": position(name, call), "limit": 0.0}
        if name in found.shapes:
            results[name] = {"at": position(name, call), "shape": list(found.shapes[name])}
        if comparison and name in results:
            results[name]["limit"] = comparison.measure().bound
            arrays[f"expected.{name}"] = comparison.reference
            arrays[f"allowed.{name}"] = comparison.allowances()
    if not results:
        raise CannotRunError(
            "its results are not unique (ties or signs), so a script cannot check them"
        )
    description = {
        "origin": f"rank {job.rank}, step {job.step}, call {job.call}",
        "strides": {names[s]: list(x.strides) for s, x in call.inputs.items() if x.strides},
        "results": results,
        "device": call.device,
        "repeats": 20 if found.check.standard == REPEAT else 1,
        "imports": [str(Path(n).resolve()) if n.endswith(".py") else n for n in imports],
    }
    return call, description, arrays


def write_script(package: str, description: dict[str, Any], path: Path) -> None:
    template = resources.files(package).joinpath("reproducer_template.py").read_text("utf-8")
    text = pprint.pformat(description, width=92, sort_dicts=False).replace("\n", "\n       ")
    write_text(path, template.replace(_PLACEHOLDER, f"CALL = {text}\n"))


def literal(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [literal(item, names) for item in value]
    if isinstance(value, dict) and "tensor" in value:
        return {"tensor": names[value["tensor"]]}
    if isinstance(value, dict) and "complex" in value:
        return {"complex": repr(complex(*value["complex"]))}
    if isinstance(value, dict):
        return {"symbol": str(value.get("symbol"))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value if isinstance(value, bool | int | float | str | None) else str(value)
