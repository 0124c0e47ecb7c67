import ml_dtypes
import numpy as np
import pytest

from trainprobe.numerics import casts
from trainprobe.numerics.elements import compare_elements, locate_errors


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(casts, "_CHUNK", 1000)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_their_formulas(seed):
    random = np.random.default_rng(seed)
    a = random.normal(size=(7, 901))
    b = a * (1 + 0.004 * random.normal(size=a.shape))
    found, relative = compare_elements(a, b), np.abs((b - a) / a)
    assert found.cosine == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))
    assert found.distance == pytest.approx(np.linalg.norm(a - b))
    assert found.max_abs_error == pytest.approx(np.abs(a - b).max())
    assert found.worst == np.abs(a - b).argmax()
    assert found.max_rel_error == pytest.approx(relative.max())
    assert found.within_0_1_percent == (relative <= 0.001).mean()
    assert found.within_0_5_percent == (relative <= 0.005).mean()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_ulps_are_those_of_the_coarser_type(dtype):
    a = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    assert 0.49 < compare_elements(a, a.astype(dtype)).max_ulp <= 0.5
    narrow = np.array([1.5], dtype)
    assert compare_elements(narrow, (narrow.view(np.uint16) + 3).view(dtype)).max_ulp == 3


def test_masks_and_shared_nans_are_no_error():
    found = compare_elements(np.array([1, -np.inf, np.nan, 2]), np.array([1, -1e9, np.nan, np.inf]))
    assert (found.distance, found.nonfinite_mismatches) == (0, 1)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[2, 5, 9], "one bad element, at [2, 5, 9]"),
        (np.s_[1, 7], "all in the row [1, 7]"),
        (np.s_[:, :, 11], "all in channel 11 of axis 2"),
        (np.s_[3, 18:], "all in the tail: the last 128 of 5,120"),
        (np.s_[:, :, 60:], "tail of axis 2, from index 60"),
        (np.s_[:], "spread over the tensor"),
    ],
)
def test_where_bad_elements_lie(where, words):
    random = np.random.default_rng(0)
    a = random.normal(size=(4, 20, 64))
    b = a + 1e-3 * random.normal(size=a.shape)
    b[where] += 1
    assert words in locate_errors(a, b, compare_elements(a, b))
