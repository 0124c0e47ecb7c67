"""Awkward tensors, and the comparison of two fingerprints of one of them."""

import math

import numpy as np
import torch

from trainprobe.numerics.fingerprint import sketch_floor

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16]
INTEGERS += [torch.int32, torch.uint32, torch.int64, torch.uint64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1e9, -65504.0, -65000.0, -7e4, -3e38]
SPECIAL += [2.0**24 + 1, -(2.0**28) - 1, 2.0**63 + 2048, -(2.0**63), 2.0**64, 1e-42]
EXACT = ("hash", "nan", "posinf", "neginf", "zeros", "masked", "mask_hash")


def noise(*shape, seed=0, dtype=torch.float32):
    values = np.random.default_rng(seed).standard_normal(shape)
    return torch.tensor(values, device="cpu").to(dtype)


def random_bits(dtype, count):
    if dtype is torch.bool:
        return noise(count) > 0
    raw = np.random.default_rng(count).integers(0, 256, count * dtype.itemsize, np.uint8)
    return torch.from_numpy(raw).view(dtype)


def value_cases(dtype):
    """One-dimensional tensors that reach each branch of each implementation."""
    yield torch.zeros(0, dtype=dtype)
    yield torch.zeros(130, dtype=dtype)
    for count in (1, 63, 64, 65, 2048, 5001):
        yield random_bits(dtype, count)
        yield (noise(count) * 20).abs().to(dtype)
    if not dtype.is_floating_point:
        if dtype.itemsize == 8:
            edges = [-(2**63), 2**63 - 1, -1, 2**24, 2**24 + 1, 2**53 + 1, -(2**40), 2**62 + 2**39]
            yield torch.tensor(edges).view(dtype)
        return
    base = noise(9000, dtype=torch.float64)
    for value in SPECIAL:
        for where in (slice(4500, 4501), slice(None, None, 3), slice(None)):
            planted = base.clone()
            planted[where] = value
            yield planted.to(dtype)
    # Each block breaks the C kernel's guess that it is like the one before.
    blocks = noise(2048, dtype=torch.float64).repeat(9, 1)
    fills = [-1e9, -1e9, -65504, -math.inf, -math.inf, 0, -1e9, -1e9, -1e9]
    blocks[:, ::5] = torch.tensor(fills)[:, None]
    blocks[7:] = torch.where(blocks[7:] < -99, blocks[7:], blocks[7:] * 1e-30)
    yield blocks.flatten().to(dtype)
    if dtype.itemsize >= 4 or dtype is torch.bfloat16:
        far = (1e-320, 1e-300, 1e-130, 1e130, 1e300) if dtype is torch.float64 else ()
        for scale in (1e-43, 1e-30, 1e-13, 1e17, 5e37, *far):
            yield (base.abs() * scale).to(dtype)
            yield (base * scale).to(dtype)
            yield torch.cat([base * scale, base, base * scale]).to(dtype)


def views(x):
    """Views of a 4-d tensor, as attention and linear layers make them."""
    matrix = x.flatten(0, 1).flatten(1)
    yield from (x.transpose(1, 2), x.permute(0, 2, 3, 1), x.permute(0, 3, 1, 2), x.mT)
    yield from (x[..., : x.shape[-1] // 2], x[..., 1:], x[..., ::2], x[:, 1::2, 1:], x[0, 0, 0, 0])
    yield from (x[:, :1].expand_as(x), x[..., :1].expand_as(x), x[0, 0, 0, 0].expand(70, 9))
    yield from (matrix.T, matrix[1:, 3:].T, matrix[:, 0], matrix.diagonal(), matrix[:3].T)


def assert_agree(got, want, exact_mean=False):
    assert [getattr(got, name) for name in EXACT] == [getattr(want, name) for name in EXACT]
    assert repr((got.minimum, got.maximum)) == repr((want.minimum, want.maximum))
    relative = 1e-13 if exact_mean else 1e-6
    subnormal = 1e-321
    if math.isnan(want.mean):
        assert math.isnan(got.mean)
    else:
        peak = max(abs(want.minimum), abs(want.maximum))
        assert abs(got.mean - want.mean) <= relative * peak + subnormal
    assert math.isclose(got.norm, want.norm, rel_tol=relative, abs_tol=subnormal)
    assert math.isclose(got.body_norm, want.body_norm, rel_tol=relative, abs_tol=subnormal)
    apart = math.dist(got.sketch.tolist(), want.sketch.tolist())
    assert apart <= sketch_floor(got, want) + subnormal
