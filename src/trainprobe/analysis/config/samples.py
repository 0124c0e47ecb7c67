"""Compares first weights and first batches by their fingerprints."""

import re
from collections.abc import Iterator, Sequence

from trainprobe.analysis.graph.completeness import counted
from trainprobe.numerics.distance import relative_distance
from trainprobe.numerics.fingerprint import Fingerprint, decode
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.config import ERROR, PASS, WARNING, Difference, Sample
from trainprobe.schema.dtypes import is_discrete, roundoff
from trainprobe.schema.run import WRAPPER_NAMES

# Four statistics that two devices summed in float32 differ by a few of its roundoffs (6e-8).
_STATISTICS_NOISE = 1e-5
# A fill or a normalisation on another processor rounds a few times, and a sketch has a floor.
_ROUNDINGS, _SKETCH_FLOOR = 4, 1e-5
_SHOWN = 3

Pair = tuple[Sample, Sample]


def plain_name(name: str) -> str:
    """The same whether DDP wraps the model or not, and in a run as in a pack."""
    parts = re.sub(r"\[(\d+)\]", r".\1", name).removeprefix("kwargs.").split(".")
    return ".".join(part for part in parts if part not in WRAPPER_NAMES)


def pair_samples(a: Sequence[Sample], b: Sequence[Sample]) -> tuple[list[Pair], list[str]]:
    """The pairs, and the names without one, in the calls that both sides have."""
    calls = {sample.call for sample in a} & {sample.call for sample in b}
    left, right = ({(s.call, plain_name(s.name)): s for s in x if s.call in calls} for x in (a, b))
    pairs = [(sample, right[key]) for key, sample in left.items() if key in right]
    return pairs, sorted({name for _, name in left.keys() ^ right.keys()})


def fingerprint_of(sample: Sample) -> Fingerprint | None:
    try:
        return decode(sample.fingerprint)
    except ValueError:  # none was taken
        return None


def judge(a: Sample, b: Sample) -> tuple[str, str] | None:
    """The level, and how they differ. None if their values are not known."""
    if None not in (a.shape, b.shape) and a.shape != b.shape:
        return ERROR, f"shape {list(a.shape or ())} in A, {list(b.shape or ())} in B"
    if a.dtype and b.dtype and a.dtype != b.dtype:
        return ERROR, f"{a.dtype} in A, {b.dtype} in B"
    left, right = fingerprint_of(a), fingerprint_of(b)
    if left is None or right is None:
        return None
    if left.hash == right.hash:
        return PASS, ""
    distance = relative_distance(left, right)
    if not (has_sketch(left) and has_sketch(right)):
        noise = _STATISTICS_NOISE
        return (PASS, "") if distance <= noise else (ERROR, f"statistics {distance:.1e} apart")
    bound = max(_ROUNDINGS * roundoff(a.dtype), _SKETCH_FLOOR)
    if distance <= bound and not is_discrete(a.dtype):
        return WARNING, f"{distance:.1e} apart, as by rounding"
    return ERROR, f"{distance:.1e} apart"


def sample_differences(
    topic: str, judged: Sequence[tuple[Sample, str, str]]
) -> Iterator[Difference]:
    """One line for each level: another seed changes every weight."""
    for level in ERROR, WARNING:
        if found := [(sample, how) for sample, its, how in judged if its == level]:
            first, how = found[0]
            name = first.name + (f" of call {first.call}" if topic == "batches" else "")
            remark = f"{how}; the first of {len(found):,} that differ, among {len(judged):,}"
            yield Difference(
                topic=topic,
                level=level,
                name=name,
                a=None,
                b=None,
                remark=remark if len(found) > 1 else how,
            )


def listed(names: Sequence[str], noun: str) -> str:
    return f"{counted(len(names), noun)} ({first_of(names)})"


def first_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")
