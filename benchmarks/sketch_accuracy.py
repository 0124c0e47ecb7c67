"""How well the distance between two sketches estimates the distance between the tensors.

python benchmarks/sketch_accuracy.py [--trials N]
"""

import argparse

import numpy as np

from trainprobe.numerics.fingerprint import decode, sketch_distance, sketch_floor
from trainprobe.numerics.scan import fingerprint_array

ERRORS = ("noise", "element", "row", "column", "offset", "permutation")
# Widths at and around multiples of the bucket count are where a weak scramble fails.
WIDTHS = (3, 63, 64, 65, 100, 128, 256, 320, 512)


def perturb(x: np.ndarray, error: str, rng: np.random.Generator) -> np.ndarray:
    y = x.copy()
    row, column = (rng.integers(size) for size in x.shape)
    if error == "noise":
        y += rng.standard_normal(x.shape, np.float32) * 0.01
    elif error == "permutation":
        y = rng.permutation(x, axis=0)
    elif error == "swap":
        flat, pair = y.reshape(-1), rng.choice(x.size, 2, replace=False)
        flat[pair] = flat[pair[::-1]]
    else:
        where = {"element": (row, column), "row": row, "column": (..., column), "offset": ...}
        y[where[error]] += 0.01
    return y


def ratios(error: str, trials: int, at_floor: bool = False) -> np.ndarray:
    """Estimate over true distance. With `at_floor`, each error is shrunk to the sketch's floor."""
    found = []
    for seed in range(trials):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((rng.integers(8, 130), WIDTHS[seed % len(WIDTHS)]), np.float32)
        y = perturb(x, error, rng)
        a = decode(fingerprint_array(x))
        if at_floor:
            change = y.astype(np.float64) - x
            y = (x + change * (sketch_floor(a, a) / np.linalg.norm(change))).astype(np.float32)
        if distance := np.linalg.norm(y.astype(np.float64) - x):
            found.append(sketch_distance(a, decode(fingerprint_array(y))) / distance)
    return np.array(found)


def rounding_over_floor(trials: int) -> np.ndarray:
    """How far rounding moves the sketch of a float32 tensor from that of its float64 copy."""
    found = []
    for seed in range(trials):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal(rng.integers(65, 100_000), np.float32)
        x = (x, x + 100, x**5, np.full_like(x, x[0]))[seed % 4]
        a, b = (decode(fingerprint_array(copy)) for copy in (x, x.astype(np.float64)))
        found.append(np.linalg.norm(a.sketch - b.sketch) / sketch_floor(a, b))
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    trials = parser.parse_args().trials
    print(f"{'error':26}{'in 0.7 to 1.4':>14}{'0.5%':>7}{'median':>8}{'99.5%':>7}")
    for at_floor in (False, True):
        for error in (*ERRORS, "swap"):
            found = ratios(error, trials, at_floor)
            share = np.mean((found >= 0.7) & (found <= 1.4))
            low, middle, high = np.quantile(found, [0.005, 0.5, 0.995])
            name = error + ", at the floor" * at_floor
            print(f"{name:26}{share:14.2%}{low:7.2f}{middle:8.2f}{high:7.2f}")
    rounding = rounding_over_floor(trials // 5)
    print(f"rounding over the floor: median {np.median(rounding):.2f}, worst {rounding.max():.2f}")


if __name__ == "__main__":
    main()
