"""Judges one saved value against another: tokens exactly, log-probabilities by their gap."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.analysis.graph.completeness import counted
from trainprobe.numerics.casts import are_equal, lowest_precision_dtype, paired_chunks, unequal
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.elements import as_real, compare_elements
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.dtypes import is_discrete, roundoff

IDENTICAL, ROUNDING, INCONCLUSIVE, DIVERGED = "identical", "rounding", "inconclusive", "diverged"
TOKENS, LOG_PROBABILITIES, NUMBERS = "tokens", "log-probabilities", "numbers"
# In units of the logits' rounding. Pretrained models' healthy mean gaps are 0.1 to 0.8 of it.
_HEALTHY_UNITS, _FAULTY_UNITS = 1.5, 4.0
# A wrong position adds little more than this, so no larger mean gap passes in any dtype.
_MOST_PASSING = 0.05
# Where the logits are not known: about twice the largest mean gap of healthy models in bf16.
# A token whose probability is off by a factor of e is no rounding in any dtype.
_LEAST_FAULTY, _TOKEN_GAP = 0.15, 1.0
# Among many tokens, the largest healthy gap is up to this many times their mean.
_LARGEST_OVER_MEAN = 20
# The same for the mean within one sequence, which says little below this length.
_SEQUENCE_OVER_MEAN, _SHORTEST_SEQUENCE = 3, 8
# A value is the end of a computation that was not seen: a few roundings of a 16-bit dtype, or the
# reordered sums of a whole float32 model.
_ROUNDINGS, _LEAST_BOUND = 4, 1e-5
_LOG_PROBABILITY = re.compile(r"log_?p(rob\w*|s)?(?![a-z])", re.IGNORECASE)
_TOKEN = re.compile(r"token|(?<![a-z])ids|response|prompt|sequence|completion", re.IGNORECASE)
_NO_TOKEN = re.compile(r"mask|reward|score|len|position|count|num", re.IGNORECASE)


class Gap(Struct, frozen=True):
    """Suspect minus reference, in nats a token."""

    tokens: int
    mean_abs: float
    mean: float
    largest: float
    largest_at: tuple[int, ...]
    worst_sequence: float  # the largest mean size of the gap within one
    kl: float  # from the reference to the suspect, if the reference sampled the tokens


class ValuePair(Struct, kw_only=True):
    key: str
    reference_key: str
    item: str
    step: int
    rank: int
    micro_step: int
    kind: str = NUMBERS
    result: str = IDENTICAL
    reason: str = ""
    reference_shape: tuple[int, ...] = ()
    suspect_shape: tuple[int, ...] = ()
    elements: int = 0
    differing: int = 0
    nans: int = 0  # in the suspect
    first: tuple[int, ...] | None = None  # the index of the first differing element
    relative_error: float | None = None
    max_abs_error: float | None = None
    gap: Gap | None = None


@np.errstate(all="ignore")
def judge_value(
    pair: ValuePair,
    reference: NDArray[Any],
    suspect: NDArray[Any],
    mask: NDArray[np.bool_] | None = None,
    max_gap: float | None = None,
    logit_rounding: Callable[[], list[float | None]] = lambda: [None, None],
) -> None:
    """`logit_rounding` gives that of both sides, where it is known."""
    pair.reference_shape, pair.suspect_shape = reference.shape, suspect.shape
    a, b = as_real(reference), as_real(suspect)
    if np.squeeze(a).shape == np.squeeze(b).shape:
        a = a.reshape(b.shape)
    is_whole = _is_whole(a) and _is_whole(b)
    name = f"{pair.key}.{pair.item}"
    is_integer = is_discrete(a.dtype.name) and is_discrete(b.dtype.name)  # as `logprob_token_ids`
    if _LOG_PROBABILITY.search(f"{name} {pair.reference_key}") and not is_integer:
        pair.kind = LOG_PROBABILITIES
    elif is_whole and _TOKEN.search(name) and not _NO_TOKEN.search(name):
        pair.kind = TOKENS
    is_same_shape = a.shape == b.shape
    if not is_same_shape:
        pair.result, pair.reason = DIVERGED, f"its shape is {list(b.shape)}, not {list(a.shape)}"
        if pair.kind != TOKENS or a.ndim != b.ndim:
            return
        # Generations that diverge usually end at different lengths.
        shared = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True))
        a, b = a[shared], b[shared]
    pair.elements = a.size
    if mask is not None and mask.shape == b.shape and is_same_shape:
        a, b = (np.where(mask, x, np.zeros((), x.dtype)) for x in (a, b))
        pair.elements = int(mask.sum())
    _find_differing(pair, a, b)
    pair.nans = decode(fingerprint_array(b)).nan
    if pair.kind == LOG_PROBABILITIES and pair.elements:
        pair.gap = _gap(a, b, pair.elements)
        found_in_suspect = decode(fingerprint_array(b))
        if pair.first is None and is_same_shape and not found_in_suspect.norm:
            if found_in_suspect.nan or found_in_suspect.neginf or found_in_suspect.posinf:
                pair.result, pair.reason = INCONCLUSIVE, "neither side has a finite log-probability"
    if pair.first is None:
        return
    found = compare_elements(a, b)
    norm = decode(fingerprint_array(a)).body_norm
    if found.nonfinite_mismatches:
        pair.gap = None
    else:
        pair.max_abs_error = found.max_abs_error
        pair.relative_error = found.distance / norm if norm else None
    values = f"is {_shown(b[pair.first])} here and {_shown(a[pair.first])} in the reference"
    counts = f"{pair.differing:,} of {pair.elements:,} differ"
    if pair.kind == TOKENS:
        shapes = "" if is_same_shape else f"; {pair.reason}"
        pair.result = DIVERGED
        pair.reason = f"the first differing token, {_token(pair.first)}, {values}; {counts}{shapes}"
        return
    precision = max(map(lowest_precision_dtype, (a, b)), key=roundoff)
    bound = max(_ROUNDINGS * roundoff(precision), _LEAST_BOUND)
    pair.result = DIVERGED
    pair.reason = f"element {list(pair.first)} {values}; {counts}" if pair.first else f"it {values}"
    if found.nonfinite_mismatches:
        pair.reason = (
            f"NaN or Inf on one side only, in {counted(found.nonfinite_mismatches, 'element')}"
        )
    elif pair.gap:
        stored = max(roundoff(precision), FLOOR) * norm / math.sqrt(pair.elements)
        _judge_gap(pair, pair.gap, max_gap, stored, logit_rounding)
    elif not is_whole:
        # One wrong element must not drown in the norm of a large tensor.
        scale = max(abs(found.worst_reference), norm / math.sqrt(pair.elements))
        if found.distance <= bound * norm and found.max_abs_error <= 8 * bound * scale:
            pair.result, pair.reason = ROUNDING, ""
        elif pair.relative_error:
            pair.reason += f"; error {pair.relative_error:.1e}, rounding explains {bound:.1e}"


def _judge_gap(
    pair: ValuePair,
    gap: Gap,
    max_gap: float | None,
    stored: float,
    logit_rounding: Callable[[], list[float | None]],
) -> None:
    """`stored` is the rounding of a log-probability in the dtype in which it was saved."""
    pair.reason = (
        f"the log-probabilities are {gap.mean_abs:.3g} apart on average, and {gap.largest:.3g} "
        f"at {_token(gap.largest_at)}"
    )
    if max_gap is not None:
        pair.result = ROUNDING if gap.mean_abs <= max_gap else DIVERGED
        return
    known = [each for each in logit_rounding() if each is not None]
    computed = max(known, default=0.0)
    passing = _HEALTHY_UNITS * stored + min(_HEALTHY_UNITS * computed, _MOST_PASSING)
    passing = passing if known else max(passing, _ROUNDINGS * stored)
    faulty = max(_FAULTY_UNITS * (stored + computed), _LEAST_FAULTY * (len(known) < 2))
    mean = max(gap.mean_abs, gap.worst_sequence / _SEQUENCE_OVER_MEAN)
    if mean > gap.mean_abs:
        pair.reason += f", and {gap.worst_sequence:.3g} on average in one sequence"
    if mean <= passing and gap.largest <= min(_LARGEST_OVER_MEAN * passing, _TOKEN_GAP):
        pair.result = ROUNDING
        return
    worst = _LARGEST_OVER_MEAN * faulty
    if mean <= faulty and gap.largest <= min(worst, max(faulty, _TOKEN_GAP)):
        pair.result = INCONCLUSIVE
    if len(known) == 2:
        pair.reason += f"; rounding the logits explains a mean of {passing:.1e}"


def _find_differing(pair: ValuePair, a: NDArray[Any], b: NDArray[Any]) -> None:
    for start, x, y in paired_chunks(a, b):
        at = np.flatnonzero(unequal(x, y))
        pair.differing += at.size
        if at.size and pair.first is None:
            pair.first = _index(start + at[0], b.shape)


def _gap(a: NDArray[Any], b: NDArray[Any], count: int) -> Gap:
    sums, largest, at = np.zeros(3), 0.0, 0
    for start, x, y in paired_chunks(a, b):
        gaps = y.astype(np.float64) - x.astype(np.float64)
        gaps[~np.isfinite(gaps)] = 0
        sizes = np.abs(gaps)
        sums += [sizes.sum(), gaps.sum(), (np.expm1(gaps) - gaps).sum()]
        if sizes.max() > largest:
            largest, at = float(sizes.max()), start + int(sizes.argmax())
    mean_abs, mean, kl = (sums / count).tolist()
    return Gap(count, mean_abs, mean, largest, _index(at, b.shape), _worst_sequence(a, b), kl)


def _worst_sequence(a: NDArray[Any], b: NDArray[Any]) -> float:
    """A mean over all would hide one wrong sequence among many."""
    worst = 0.0
    for x, y in zip(a, b, strict=True) if a.ndim == 2 else ():
        sizes = np.abs(y.astype(np.float64) - x.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & ((x != 0) | (y != 0))]  # masked tokens are 0 in both
        worst = max(worst, float(sizes.sum()) / max(sizes.size, _SHORTEST_SEQUENCE))
    return worst


def _is_whole(array: NDArray[Any]) -> bool:
    """Token numbers are often saved as floats. Beyond 2**24, every float32 is whole."""
    return is_discrete(array.dtype.name) or all(
        are_equal(wide := x.astype(np.float64), np.round(wide)) and np.abs(wide).max() <= 2**24
        for _, x, _ in paired_chunks(array, array)
    )


def _index(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, shape))) if shape else ()


def _token(index: tuple[int, ...]) -> str:
    if len(index) == 2:
        return f"position {index[1]} of sequence {index[0]}"
    return f"position {index[0]}" if len(index) == 1 else f"element {list(index)}"


def _shown(number: Any) -> str:
    return str(int(number)) if is_discrete(number.dtype.name) else f"{float(number):.9g}"
