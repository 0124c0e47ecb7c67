import numpy as np
import pytest

from trainprobe.numerics.intervals import innermost, own_lengths, union

EPOCH = 1_736_408_883_973_810_001  # past what a float holds


def drawn(random):
    starts = random.integers(0, 60, random.integers(0, 12))
    return starts + EPOCH, starts + random.integers(0, 15, len(starts)) + EPOCH


def points(starts, ends):
    return {t for a, b in zip(starts.tolist(), ends.tolist(), strict=True) for t in range(a, b)}


@pytest.mark.parametrize("seed", range(10))
def test_arithmetic_equals_counting_points(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        a, b = drawn(random), drawn(random)
        first, second = union(*a), union(*b)
        assert points(*first) == points(*a)
        assert (first.starts[1:] > first.ends[:-1]).all()
        assert first.length == len(points(*a))
        assert first.joined(second).length == len(points(*a) | points(*b))
        assert first.outside(second) == len(points(*a) - points(*b))
        assert first.span == (a[1].max() - a[0].min() if len(a[0]) else 0)


@pytest.mark.parametrize("seed", range(10))
def test_innermost_equals_a_search(seed):
    random, times = np.random.default_rng(seed), np.arange(-2, 80) + EPOCH
    for _ in range(50):
        starts, ends = drawn(random)
        spans = list(zip(starts.tolist(), (-ends).tolist(), strict=True))
        for time, found in zip(times.tolist(), innermost(starts, ends, times), strict=True):
            holders = [span for span in spans if span[0] <= time <= -span[1]]
            assert (spans[found] if found >= 0 else None) == max(holders, default=None)


def test_own_lengths_leave_out_what_is_nested():
    starts, ends = np.array([[30, 0, 10, 12, 200], [60, 100, 20, 15, 210]])
    assert own_lengths(starts, ends).tolist() == [30, 60, 7, 3, 10]
