"""Judges one call's results: against a reference, and against the same call run again."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from trainprobe.numerics.casts import are_equal, unequal
from trainprobe.numerics.elements import as_real
from trainprobe.operators.entry import EXACT, GENERAL, THRESHOLD, ULP
from trainprobe.replay import ambiguity, standards
from trainprobe.replay.accuracy import Accuracy, Comparison, peak
from trainprobe.replay.conditioning import downcasts_its_inputs, refinements
from trainprobe.replay.invocation import Array, CannotRunError, Invocation, Kernel, Results
from trainprobe.schema.dtypes import float_format, is_discrete, roundoff
from trainprobe.schema.records import NONE, Check

REPEAT = "repeat"
MAX_ELEMENTS = 1 << 28  # of one tensor: 2 GiB in float64, of which several are held
KEPT_FAILURES = 3  # of each operator; one wrong kernel fails in every layer and step
_HOPELESS = 100  # times the limit; a better measure of the conditioning changes that by 2 or 3
_HIGHEST_PRECISION = ("float64", "complex128")
_NO_PREDICTION = "no higher-precision result can be computed: register a reference for it"
OWN_REFERENCE = "it is its own reference: float64 or integers on the CPU"
_RANK = {"passed": 0, "exempt": 1, "unchecked": 2, "failed": 3}


@dataclass
class Examination:
    check: Check
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    call: Invocation | None = None  # the one, or the item of a list, that `check` is about
    excess: float = math.inf  # how many times its limit the worst error is
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of results that lack them


def verdict(result: str, reason: str, standard: str = "", error: float = 0.0) -> Examination:
    return Examination(Check(NONE, result, standard, error, 0.0, reason))


def worst(found: list[Examination]) -> Examination:
    return max(found, key=lambda each: (_RANK[each.check.result], each.check.error))


def examine(kernel: Kernel, call: Invocation, actual: Results, repeats: int = 1) -> Examination:
    """`repeats` is 0 where the call cannot be run on the device that gave `actual`."""
    if not actual:
        return verdict("exempt", "it returns no tensor")
    if max(array.size for array in actual.values()) > MAX_ELEMENTS:
        return verdict("unchecked", "it is too large")
    found = verdict("exempt", OWN_REFERENCE)
    lanes = [] if _is_own_reference(kernel, call, actual) else call.lanes()
    for number, lane in enumerate(lanes):
        mine = {k: v for k, v in actual.items() if lane.lane == NONE or _is_of(k, lane.lane)}
        try:
            judged = against_reference(kernel, lane, mine)
        except CannotRunError as error:
            judged = verdict(error.result, str(error))
        found = worst([found, judged]) if number else judged
    if repeats and found.check.result != "failed":
        varied = repeatability(kernel, call, actual, repeats)
        if varied is not None and varied.check.result == "failed":
            return varied
        if varied is not None and found.check.result == "passed":
            if _varies_beyond_rounding(kernel, call, actual):
                varied.check = Check(
                    NONE, "failed", REPEAT, varied.check.error, 0.0, varied.check.reason
                )
                return varied
            found.check = Check(NONE, "passed", REPEAT, found.check.error, 0.0, varied.check.reason)
    return found


def against_reference(
    kernel: Kernel, call: Invocation, actual: Results, expected: Results | None = None
) -> Examination:
    """`expected` stands in for the reference's results, and counts as rounded like `actual`."""
    second_opinion = expected is not None
    expected = ambiguity.settled(call, expected or kernel.reference(call, actual))
    standard = standards.standard_of(call)
    stock = standards.is_stock(call.signature)
    by_itself = not (stock or kernel.has_reference or second_opinion)
    found, comparisons, shapes = [], {}, {}
    for name, array in ambiguity.settled(call, actual).items():
        if (
            by_itself
            and array.size
            and not _has_higher_precision(kernel, call, actual, name, expected)
        ):
            found.append(verdict("unchecked", _NO_PREDICTION))
            continue
        if name not in expected or not (array.size or expected[name].size):
            continue
        permuted = not stock and array.squeeze().shape != expected[name].squeeze().shape
        if permuted or as_real(expected[name]).size != as_real(array).size:
            shapes[name] = expected[name].shape
            both = f"{list(array.shape)}, and the reference's {list(shapes[name])}"
            found.append(verdict("failed", f"its result has the shape {both}", standard, 1.0))
            continue
        limits = standards.limits_for(call, standard, array.dtype.name, array.size)
        if second_opinion:
            limits = limits._replace(
                ulps=2 * limits.ulps, own=2 * limits.own, narrow=2 * limits.narrow
            )
        comparison, accuracy = _measured(kernel, call, actual, name, expected[name], array, limits)
        comparisons[name] = comparison
        failed = accuracy.excess > 1
        reason = _describe(comparison, accuracy, array, name, len(actual)) if failed else ""
        bound = accuracy.bound if accuracy.error > accuracy.bound or not failed else 0.0
        result = "failed" if failed else "passed"
        check = Check(NONE, result, standard, accuracy.error, bound, reason)
        found.append(Examination(check, excess=accuracy.excess))
    if not found:
        empty = not any(array.size for array in actual.values())
        reason = "its reference returns no tensor" if kernel.has_reference else _NO_PREDICTION
        return verdict("passed", "", standard) if empty else verdict("unchecked", reason)
    judged = replace(worst(found), comparisons=comparisons, call=call, shapes=shapes)
    if judged.check.result == "failed" and ambiguity.writes_one_place_twice(call):
        return verdict("exempt", "it writes one element twice, and either value may stay")
    return judged


def repeatability(
    kernel: Kernel, call: Invocation, actual: Results, repeats: int, strict: bool = False
) -> Examination | None:
    """None if the call repeats bit for bit. With `strict`, a custom operator must do so too."""
    try:
        first = kernel.run(call)
        # Our copies lie elsewhere in memory, which may change a sum's order. So compare those.
        tries = repeats - 1 if _distance(actual, first) is None else max(repeats, 4)
        distances = (_distance(first, kernel.run(call)) for _ in range(tries))
        distance = next((each for each in distances if each is not None), None)
    except CannotRunError:
        return None
    if distance is None:
        return None
    standard, stock = standards.standard_of(call), standards.is_stock(call.signature)
    excused = standards.may_vary(call, standard) and (stock or not strict)
    reason = f"two runs on the same inputs give results {distance:.1e} apart"
    return replace(verdict("passed" if excused else "failed", reason, REPEAT, distance), call=call)


def _has_higher_precision(
    kernel: Kernel, call: Invocation, actual: Results, name: str, expected: Results
) -> bool:
    """An operator that casts its inputs down only repeats itself when it is handed float64."""
    if name not in expected:
        return False
    array = actual[name]
    if is_discrete(array.dtype.name) or array.dtype.name in _HIGHEST_PRECISION or not call.floats():
        return True
    if not np.array_equal(array.astype(expected[name].dtype), expected[name], equal_nan=True):
        return True
    return not downcasts_its_inputs(
        call,
        lambda changed: kernel.reference(changed, actual)[name],
        expected[name],
        roundoff(array.dtype.name),
    )


def _varies_beyond_rounding(kernel: Kernel, call: Invocation, actual: Results) -> bool:
    """Where an operator is its own reference, its variation passes for bad conditioning. But in
    float64, another order of adding moves it by less than the low-precision dtype's rounding."""
    if standards.is_stock(call.signature) or kernel.has_reference:
        return False
    try:
        first = kernel.reference(call, actual)
        drift = max(_distance(first, kernel.reference(call, actual)) or 0.0 for _ in range(3))
    except CannotRunError:
        return False
    limits = (
        standards.limits_for(call, GENERAL, array.dtype.name, array.size)
        for array in actual.values()
    )
    return drift > 4 * max(each.own + each.wide for each in limits)


def _measured(
    kernel: Kernel,
    call: Invocation,
    actual: Results,
    name: str,
    expected: Array,
    array: Array,
    limits: standards.Limits,
) -> tuple[Comparison, Accuracy]:
    comparison = Comparison(expected, array, limits, lenient=False)
    accuracy = comparison.measure()
    if accuracy.excess <= 1:
        return comparison, accuracy
    if math.isinf(accuracy.largest) and _is_near_the_limit(call, expected, array, limits.standard):
        comparison = Comparison(expected, array, limits, lenient=True)
    if limits.standard == THRESHOLD:
        # 1 + erf(x) and its like cancel inside, so they err by the size of what went in.
        comparison.scale = max(peak(expected), min(map(peak, call.floats().values()), default=0.0))
    accuracy = comparison.measure()

    def reference(changed: Invocation) -> Array:
        return ambiguity.settled(changed, kernel.reference(changed, actual))[name]

    steps = refinements(call, reference, comparison, accuracy.bad) if accuracy.excess > 1 else ()
    for number, _ in enumerate(steps):
        accuracy = comparison.measure()
        if accuracy.excess <= 1 or (number >= 3 and _HOPELESS < accuracy.excess < math.inf):
            break
    return comparison, accuracy


def _is_near_the_limit(call: Invocation, expected: Array, array: Array, standard: str) -> bool:
    """Kernels spread NaN each in their own way, and partial sums overflow before the total."""
    number = float_format(array.dtype.name)
    if number is None or (standard in (EXACT, ULP) and array.dtype.kind != "c"):
        return False
    inputs = call.floats().values()
    if not all(np.isfinite(x).all() for x in (expected, *inputs)):
        return True
    return max(map(peak, (expected, *inputs))) > number.largest / 16


def _is_own_reference(kernel: Kernel, call: Invocation, actual: Results) -> bool:
    arrays = (*actual.values(), *(each.array for each in call.inputs.values()))
    widest = all(is_discrete(a.dtype.name) or a.dtype.name in _HIGHEST_PRECISION for a in arrays)
    strided = any(each.strides for each in call.inputs.values())
    return widest and call.device == "cpu" and not (strided or kernel.has_reference)


def _is_of(name: str, lane: int) -> bool:
    return name.endswith(f"[{lane}]")


@np.errstate(all="ignore")
def _distance(first: Results, second: Results) -> float | None:
    """None if all agree, NaN with NaN. 1 if a NaN or an infinity comes and goes."""
    for name, a in first.items():
        b = second.get(name, a)
        if a.shape != b.shape:
            return 1.0
        if not are_equal(a, b):
            x, y = (as_real(z).astype(np.float64) for z in (a, b))
            both = np.isfinite(x) & np.isfinite(y)
            if unequal(x[~both], y[~both]).any():
                return 1.0
            x, y = (z[both] / max(peak(a), peak(b)) for z in (x, y))
            return float(np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y)))
    return None


@np.errstate(all="ignore")
def _describe(comparison: Comparison, found: Accuracy, array: Array, name: str, count: int) -> str:
    which = f" of {name}" if count > 1 else ""
    size, bad, number = comparison.reference.size, found.bad, comparison.number
    if found.bound and found.error > found.bound and not 0 < bad.size <= max(size // 100, 1) < size:
        if found.largest < math.inf and not _is_flushed(comparison, bad):
            return (
                f"the error{which} is {found.error / found.bound:.3g} times what rounding explains"
            )
    expected, actual = (
        x[bad].astype(np.float64) for x in (comparison.reference, comparison.actual)
    )
    at = int(np.nan_to_num(np.abs(actual - expected), nan=np.inf).argmax())
    index = [int(i) for i in np.unravel_index(bad[at], as_real(array).shape)]
    digits = 9 if number is None or number.roundoff < 1e-6 else 5
    example = f"{index} is {actual[at]:.{digits}g} and should be {expected[at]:.{digits}g}"
    if _is_flushed(comparison, bad):
        return f"{bad.size:,} subnormal elements{which} are flushed to zero: {example}"
    if bad.size == 1:
        return f"one element{which} is wrong: {example}"
    return f"{bad.size:,} of {size:,} elements{which} are wrong: {example}"


def _is_flushed(comparison: Comparison, bad: Array) -> bool:
    number = comparison.number
    if number is None or not bad.size or comparison.actual[bad].astype(np.float64).any():
        return False
    return bool(np.abs(comparison.reference[bad]).max() < number.spacing / number.roundoff / 2)
