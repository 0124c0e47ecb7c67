"""Seeded tensors of any type, strides and placement."""

import math

import numpy as np
import torch

from support.fingerprint_cases import SPECIAL

SIZES = (1, 1, 2, 3, 5, 8, 17, 32, 63, 64, 65, 130, 513)


def random_values(random, dtype, count):
    if random.random() < 0.25 and dtype is not torch.bool:
        raw = random.integers(0, 256, count * dtype.itemsize, np.uint8)
        return torch.from_numpy(raw).view(dtype)
    values = random.standard_normal(count)
    if not dtype.is_floating_point:
        whole = (values * 2.0 ** random.integers(0, 60)).astype(np.int64)
        return torch.from_numpy(whole).to(dtype)
    far = 300 if dtype is torch.float64 else 40
    values *= 10.0 ** random.integers(-far, far) if random.random() < 0.4 else 1
    for _ in range(random.integers(0, 3)):
        values[random.random(count) < random.choice([0.01, 0.5])] = random.choice(SPECIAL)
    return torch.from_numpy(values).to(dtype)


def random_shard(random, dtype, most):
    """A tensor of at most `most` elements, with an offset and a global shape."""
    shape = [int(size) for size in random.choice(SIZES, random.integers(0, 6))]
    while math.prod(shape) > most:
        shape[int(np.argmax(shape))] //= 3
    strides, reach = [0] * len(shape), 1
    order = random.permutation(len(shape)) if random.random() < 0.6 else range(len(shape))[::-1]
    for dim in order:
        # Mostly dense; otherwise with gaps, expanded or overlapping.
        strides[dim] = int(random.choice([reach] * 5 + [reach + 3, 2 * reach, 0, 1]))
        reach = max(reach, strides[dim] * shape[dim])
    start = int(random.integers(0, 9))
    count = start + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    tensor = random_values(random, dtype, count).as_strided(shape, strides, start)
    kind = random.random()
    if kind < 0.5 or not shape:
        return tensor, 0, None
    if kind < 0.65:
        return tensor, int(random.integers(0, 2 ** random.integers(1, 50))), None
    whole = [size + int(random.choice([0, 0, 1, 64, 100])) for size in shape]
    whole[0] += int(random.choice([0, 2**26]))
    corner = [random.integers(0, all_ - size + 1) for size, all_ in zip(shape, whole, strict=True)]
    offset = sum(int(at) * math.prod(whole[dim + 1 :]) for dim, at in enumerate(corner))
    return tensor, offset, tuple(whole)
