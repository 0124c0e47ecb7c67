"""What a fingerprint promises, whichever kernel made it."""

import math

import ml_dtypes
import numpy as np
import pytest
from sketch_accuracy import ERRORS, ratios, rounding_over_floor

from trainprobe.numerics import scan
from trainprobe.numerics.distance import relative_distance
from trainprobe.numerics.fingerprint import (
    decode,
    encode,
    has_nonfinite,
    is_mask_fill,
    merge,
    sketch_distance,
    sketch_dot,
    sketch_floor,
)
from trainprobe.numerics.scan import fingerprint_array

SMALL_FLOATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.fixture(params=scan.KERNELS)
def kernel(request):
    before = scan.KERNEL
    scan.use_kernel(request.param)
    yield
    scan.use_kernel(before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def of(array, *placement):
    return decode(fingerprint_array(array, *placement))


def test_stored_bytes_never_change(kernel):
    values = np.array([1, -2, 0, np.nan, -np.inf, -(2.0**30), 0.1, 2**24 + 1])
    assert fingerprint_array(values[:6].astype(np.float32)).hex() == (
        "0000c0afad96d8ea03060000000000000000d0c1000000000000f03f000040000000b0c1000000000000d041"
        "01000000000000000000803f000000c000000000000000000000000000000000010000000000000000000000"
        "000000000100000000000000020000000000000076e320736723f8c5a8f4979b77e30140"
    )
    far = of(values, 2**40 + 60)
    assert (far.hash, far.mask_hash) == (0xDB8D16F09A7A608B, 0xDC92631CB26E42B8)
    assert {int(b): round(float(far.sketch[b])) for b in np.flatnonzero(far.sketch)} == {
        28: 0,
        29: -16777216,
        54: 1,
        55: 2,
    }


def test_size():
    assert len(fingerprint_array(np.ones(1000, np.float32))) == 308
    assert len(fingerprint_array(np.ones((), np.float32))) == 56


def test_malformed_bytes_are_refused():
    raw = fingerprint_array(np.array([1, np.nan, -np.inf]))
    assert encode(decode(raw)) == raw
    broken = [raw[:n] for n in range(len(raw))] + [raw + b"\0"]
    broken += [raw[:8] + bytes([flags]) + raw[9:] for flags in (0, 15, 19, 131)]
    for bad in broken:
        with pytest.raises(ValueError, match="malformed"):
            decode(bad)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_statistics_against_float64(kernel, rng, dtype):
    x = (rng.standard_normal(10_000) + 3).astype(dtype)
    x[[5, 6, 7, 8, 9, 10, 11]] = [np.nan, np.inf, np.inf, -np.inf, 0, -0.0, -65504]
    wide = x.astype(np.float64)
    finite, got = wide[np.isfinite(wide)], of(x)
    assert (got.nan, got.posinf, got.neginf, got.zeros, got.masked) == (1, 2, 1, 2, 2)
    assert (got.minimum, got.maximum) == (finite.min(), finite.max())
    want = finite.mean(), np.linalg.norm(finite), np.linalg.norm(finite[finite > -100])
    relative = 1e-13 if dtype is np.float64 else 3e-7
    assert (got.mean, got.norm, got.body_norm) == pytest.approx(want, rel=relative)
    assert has_nonfinite(fingerprint_array(x))
    assert not has_nonfinite(fingerprint_array(finite))


@pytest.mark.parametrize("values", [[], [np.nan, np.inf]])
def test_no_finite_element(kernel, values):
    got = of(np.array(values, np.float32))
    assert np.isnan([got.minimum, got.maximum, got.mean]).all()
    assert got.norm == 0


def test_integers_are_exact(kernel):
    for values, dtype in (([1 - 2**63, 2**63 - 1], np.int64), ([2**53 + 1, 2**64 - 1], np.uint64)):
        got = of(np.array(values, dtype))
        assert [got.minimum, got.maximum] == values
        assert got.masked == 0
    assert of(np.full(999, 2**40 + 1)).mean == 2**40 + 1
    assert repr(of(np.array([True, False])).maximum) == "1"
    assert repr(of(np.array([-8, 7], ml_dtypes.int4)).minimum) == "-8"


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float16, 6e4),
        (np.float32, 3e38),
        (np.float32, 1e-44),
        (np.float64, 1e305),
        (np.float64, 1e-305),
    ],
)
def test_extreme_sizes(kernel, dtype, size):
    x = np.full(10_000, size, dtype)
    got, norm = of(x), 100 * float(x[0])
    assert math.isclose(got.norm, norm, rel_tol=1e-6)
    assert math.isclose(got.mean, float(x[0]), rel_tol=1e-6)
    assert 0.7 < sketch_distance(got, of(np.zeros_like(x))) / norm < 1.4


def test_exact_casts_keep_the_hash(kernel, rng):
    def hashes(x, *dtypes):
        with np.errstate(invalid="ignore"):
            return {of(x).hash, *(of(x.astype(dtype)).hash for dtype in dtypes)}

    for dtype in SMALL_FLOATS:
        every = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}")
        assert len(hashes(every.view(dtype), np.float32, np.float64)) == 1
    assert len(hashes(rng.random(99) < 0.5, np.int8, np.uint64, np.float16, ">f8")) == 1
    assert len(hashes(rng.integers(-(2**31), 2**31, 999, np.int32), np.int64, np.float64)) == 1
    assert len(hashes(rng.integers(0, 2**53, 999, np.uint64) << np.uint64(11), np.float64)) == 1
    assert of(np.array([-0.0, -np.nan])).hash == of(np.array([0.0, np.nan])).hash
    assert of(np.zeros(99)).hash == 0
    z = rng.standard_normal((9, 20)).astype(np.float32)
    assert of(z.view(np.complex64).T).hash == of(z.reshape(9, 10, 2).swapaxes(0, 1)).hash


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4", "i8"])
def test_small_edits_change_the_hash(kernel, rng, dtype):
    x = (rng.permutation(300) * 3.1 + 5).astype(dtype)
    edits = [x, x[::-1], np.roll(x, 64)]
    for bit in range(8 * x.itemsize):
        edits.append(x.copy())
        edits[-1].view(f"u{x.itemsize}")[bit] ^= np.dtype(f"u{x.itemsize}").type(1 << bit)
    for other in range(1, 300, 3):
        edits += [x.copy(), x.copy()]
        edits[-1][[0, other]] *= -1
        edits[-2][[0, other]] = x[[other, 0]]
    assert len({of(edit).hash for edit in edits}) == len(edits)


def test_mask_fills_leave_the_sketch_alone(kernel, rng):
    scores = rng.standard_normal((40, 40)).astype(np.float16).astype(np.float32)
    mask = np.triu(np.ones((40, 40), bool), 1)
    want, mask_hashes = of(np.where(mask, 0, scores)), set()
    for fill in (-np.inf, -1e9, np.finfo(np.float32).min, -65504 + 32, -65536):
        assert is_mask_fill(fill)
        got = of(np.where(mask, np.float32(fill), scores))
        assert got.masked == mask.sum()
        assert sketch_distance(got, want) <= sketch_floor(got, want)
        mask_hashes.add(got.mask_hash)
    assert len(mask_hashes) == 1
    assert of(np.where(mask.T, -np.inf, scores)).mask_hash not in {0, *mask_hashes}
    edges = np.array([-(2**29), -66048, -65024], np.float32)
    for x in (edges, np.nextafter(edges, 0), np.nextafter(edges, -np.inf), -edges):
        assert of(x).masked == sum(is_mask_fill(value) for value in x.tolist())


@pytest.mark.parametrize("shape", [(5, 6), (37, 50), (16, 128)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.complex64])
def test_shards_add(kernel, rng, shape, dtype):
    x = (rng.standard_normal(shape) * 100).astype(dtype)
    if x.dtype.kind == "f":
        x[0, 1], x[4, 4] = np.nan, -1e9
    whole, flat = of(x), x.reshape(-1)
    for shards in (
        [(x[:2], 0), (x[2:], 2 * shape[1]), (x[:0], 0)],
        [(x[:, :1], 0), (x[:, 1:4], 1), (np.asfortranarray(x[:, 4:]), 4)],
        [(flat[:7], 0), (flat[7:], 7)],
    ):
        got = merge([(of(shard, offset, shape), shard.size) for shard, offset in shards])
        for name in ("hash", "mask_hash", "minimum", "maximum", "nan", "zeros", "masked"):
            assert getattr(got, name) == getattr(whole, name)
        assert (got.mean, got.norm) == pytest.approx((whole.mean, whole.norm), rel=1e-6, abs=1e-4)
        assert np.linalg.norm(got.sketch - whole.sketch) <= sketch_floor(got, whole)


def test_indices_beyond_32_bits(kernel):
    assert len({of(np.ones(70), 100 + shift).hash for shift in (0, 2**32, 2**38, 2**62)}) == 4


def test_bad_input_is_refused():
    for placement in ((-1, None), (3, (4, 4)), (12, (4, 4)), (0, (3,))):
        with pytest.raises(ValueError, match="does not fit"):
            fingerprint_array(np.ones((2, 2)), *placement)
    for array in (np.array(["a"]), np.array([None]), np.zeros(2, "f4,f4")):
        with pytest.raises(ValueError, match="not numbers"):
            fingerprint_array(array)


def test_small_tensors_keep_their_elements(kernel, rng):
    a, b = rng.standard_normal((2, 5, 8)).astype(np.float32)
    assert of(a.T).sketch.tolist() == a.T.reshape(-1).tolist()
    assert sketch_distance(of(a), of(b), 2.0) == pytest.approx(np.linalg.norm(a - 2 * b))
    assert sketch_dot(of(a), of(b)) == pytest.approx((a * b).sum(), rel=1e-5)


@pytest.mark.parametrize("error", ERRORS)
def test_sketch_estimates_the_distance(error):
    found = ratios(error, trials=300)
    assert np.mean((found >= 0.7) & (found <= 1.4)) >= 0.99


def test_floor_covers_rounding(kernel):
    assert rounding_over_floor(trials=12).max() < 0.5


@pytest.mark.parametrize("factor", [1.0, 1024.0])
def test_ordinary_value_that_passes_for_a_mask_fill_is_no_error(factor):
    scaled = np.random.default_rng(0).normal(0, 6e4, 60).astype(np.float32)
    scaled[7] = -65_030
    plain = scaled * np.float32(0.999 / factor)
    a, b = decode(fingerprint_array(plain)), decode(fingerprint_array(scaled))
    assert b.masked > a.masked
    assert relative_distance(a, b, factor) < 2e-3 < relative_distance(a, b, 1.1 * factor)
