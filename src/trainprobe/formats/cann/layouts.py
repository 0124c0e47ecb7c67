"""Ascend's tiled layouts of tensors, and the way back to the plain one."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

# By their numbers in dump_data.proto.
NAMES = {
    0: "NCHW", 1: "NHWC", 2: "ND", 3: "NC1HWC0", 4: "FRACTAL_Z", 6: "NHWC1C0", 9: "C1HWNC0",
    12: "NC1HWC0_C04", 13: "FRACTAL_Z_C04", 14: "CHWN", 16: "HWCN", 25: "C1HWNCoC0", 26: "MD",
    27: "NDHWC", 28: "FRACTAL_ZZ", 29: "FRACTAL_NZ", 30: "NCDHW", 31: "DHWCN", 32: "NDC1HWC0",
    33: "FRACTAL_Z_3D", 34: "CN", 35: "NC", 36: "DHWNC", 37: "FRACTAL_Z_3D_TRANSPOSE",
    38: "FRACTAL_ZN_LSTM", 39: "FRACTAL_Z_G", 40: "RESERVED", 41: "ALL", 42: "NULL",
    43: "ND_RNN_BIAS", 44: "FRACTAL_ZN_RNN", 47: "NCL", 48: "FRACTAL_Z_WINO", 49: "C1HWC0",
    50: "FRACTAL_NZ_C0_16", 51: "FRACTAL_NZ_C0_32", 52: "FRACTAL_NZ_C0_2", 53: "FRACTAL_NZ_C0_4",
    54: "FRACTAL_NZ_C0_8",
}  # fmt: skip
# Where a dump does not give the order of a tensor's axes, the first that fits is taken.
_IMAGES, _VOLUMES = ("NCHW", "NHWC", "HWCN", "CHWN"), ("NCDHW", "NDHWC", "DHWCN", "DHWNC")
ORDERS = (*_IMAGES, *_VOLUMES)
GUESSED = (
    "fit several orders of axes, and the dump does not say which. The first that fits is taken, "
    "NCHW before NHWC, so their elements may stand in another order"
)
PLAIN = frozenset((*ORDERS, "ND", "MD", "NC", "CN", "NCL", "RESERVED", "ALL", "NULL"))


class _Tiling(NamedTuple):
    """A word is a stored axis. `C` counts the tiles of an axis, and `c` the places in a tile."""

    stored: str
    orders: tuple[str, ...]


_MATRICES = ("BNC",)  # B stands for all axes before the last two
_TILINGS = {
    "NC1HWC0": _Tiling("N C H W c", _IMAGES),
    "NC1HWC0_C04": _Tiling("N C H W c", _IMAGES),
    "NHWC1C0": _Tiling("N H W C c", _IMAGES),
    "C1HWNC0": _Tiling("C H W N c", _IMAGES),
    "NDC1HWC0": _Tiling("N D C H W c", _VOLUMES),
    "FRACTAL_Z": _Tiling("GCHW N n c", _IMAGES),  # G counts the blocks of a grouped convolution
    "FRACTAL_Z_3D": _Tiling("GDCHW N n c", _VOLUMES),
    "FRACTAL_ZZ": _Tiling("B N C n c", _MATRICES),
    **{x: _Tiling("B C N n c", _MATRICES) for x in NAMES.values() if x.startswith("FRACTAL_NZ")},
}


class Plain(NamedTuple):
    array: NDArray[Any]
    order: str = ""  # of its axes, if it is an image, a volume or a filter
    is_undone: bool = True  # else it is as it was stored, padding included
    is_guess: bool = False  # another order fits too, and would give another array


def undo(
    array: NDArray[Any], layout: str, original: Shape, groups: int = 1, stated: str = ""
) -> Plain:
    """`original` and `stated` are the shape and order that the model knows, if the dump tells."""
    if layout in PLAIN:
        array = array.reshape(original) if original and math.prod(original) == array.size else array
        return Plain(array, layout if layout in ORDERS and len(layout) == array.ndim else "")
    if not array.size:
        return Plain(array.reshape(original) if 0 in original else array)
    if (tiling := _TILINGS.get(layout)) is None:
        return Plain(array, is_undone=False)
    words, stored = tiling.stored.split(), array.shape
    if tiling.orders == _MATRICES and len(stored) >= 4:
        stored = math.prod(stored[:-4]), *stored[-4:]
    if len(stored) != len(words):
        return Plain(array, is_undone=False)
    tile = {word: size for word, size in zip(words, stored, strict=True) if word.islower()}
    fits = []
    for order, sizes in _readings(tiling, original):
        joined = _groups_in_a_block(sizes, tile, groups if "G" in tiling.stored else 1)
        counts = _counts(sizes, tile, *joined)
        if stored == tuple(math.prod(counts[axis] for axis in word) for word in words):
            fits.append((order, sizes, counts, joined))
    if fits := [each for each in fits if each[0] == stated] or fits:
        order, sizes, counts, joined = fits[0]
        found = _untiled(array, "".join(words), counts, order, sizes, *joined)
        is_named = order in ORDERS and len(order) == len(original)
        long_axes = {tuple(x for x in axes if lengths[x] > 1) for axes, lengths, *_ in fits}
        return Plain(found.reshape(original), order if is_named else "", True, len(long_axes) > 1)
    if not original and array.size == math.prod(tile.values()):  # a scalar takes one tile
        return Plain(array.reshape(-1)[:1].reshape(()))
    return Plain(array, is_undone=False)


def as_fractal_z(plain: Plain) -> NDArray[Any]:
    """A filter of one group, in tiles of 16 by 16."""
    array = reordered(plain, "NCHW")
    n, c, h, w = array.shape
    padded = np.pad(array, ((0, -n % 16), (0, -c % 16), (0, 0), (0, 0)))
    tiles = padded.reshape(-(-n // 16), 16, -(-c // 16), 16, h, w).transpose(2, 4, 5, 0, 1, 3)
    return tiles.reshape(-(-c // 16) * h * w, -(-n // 16), 16, 16)


def reordered(plain: Plain, order: str) -> NDArray[Any]:
    return plain.array.transpose([plain.order.index(axis) for axis in order])


def _readings(tiling: _Tiling, original: Shape) -> Iterator[tuple[str, dict[str, int]]]:
    """A shape of fewer axes, such as a bias's, has been filled up with axes of length 1."""
    if tiling.orders == _MATRICES and len(original) >= 2:
        original = math.prod(original[:-2]), *original[-2:]
    for order in tiling.orders if original else ():
        for axes in combinations(order[::-1], len(original)):
            yield order, dict.fromkeys(order, 1) | dict(zip(axes[::-1], original, strict=True))


def _groups_in_a_block(sizes: dict[str, int], tile: dict[str, int], groups: int) -> tuple[int, int]:
    """The groups, and how many of them share a block: as many as fill whole tiles."""
    if groups < 2 or sizes["N"] % groups or not sizes["N"] * sizes["C"]:
        return 1, 1
    own = (sizes["C"], tile["c"]), (sizes["N"] // groups, tile["n"])
    return groups, min(math.lcm(*(edge // math.gcd(size, edge) for size, edge in own)), groups)


def _counts(
    sizes: dict[str, int], tile: dict[str, int], groups: int, joined: int
) -> dict[str, int]:
    block = sizes | {"N": sizes["N"] // groups * joined, "C": sizes["C"] * joined}
    counts = {axis: -(-size // tile.get(axis.lower(), 1)) for axis, size in block.items()}
    return counts | tile | {"G": -(-groups // joined)}


def _untiled(
    array: NDArray[Any],
    axes: str,
    counts: dict[str, int],
    order: str,
    sizes: dict[str, int],
    groups: int,
    joined: int,
) -> NDArray[Any]:
    axes = axes if "G" in axes else f"G{axes}"
    wanted = "GNC" + "".join(axis for axis in order if axis not in "NC")
    places = [axes.index(x) for axis in wanted for x in (axis, axis.lower()) if x in axes]
    blocks = array.reshape([counts[axis] for axis in axes]).transpose(places)
    blocks = blocks.reshape([counts[axis] * counts.get(axis.lower(), 1) for axis in wanted])
    # The groups of a block lie along its diagonal.
    n, c = sizes["N"] // groups, sizes["C"]
    found = (divmod(group, joined) for group in range(groups))
    parts = [blocks[block, at * n : (at + 1) * n, at * c : (at + 1) * c] for block, at in found]
    whole = parts[0] if groups == 1 else np.concatenate(parts)
    return whole.transpose([wanted.index(axis) - 1 for axis in order])
