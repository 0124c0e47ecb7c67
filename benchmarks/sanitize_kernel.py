"""Builds the C kernel with the address and undefined-behaviour sanitizers, and tries to break it.

python benchmarks/sanitize_kernel.py [--seeds N] [--first N] [--level 0-3] [--kernel NAME]

Each kernel that this processor runs gets seeded random arrays, in memory of exactly their size,
and must agree with the NumPy twin. Exits with 77 if the compiler has no sanitizers.
"""

import argparse
import ctypes
import importlib.util
import math
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from trainprobe.numerics import plain_scan, probes, scan
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.placement import place

UNAVAILABLE = 77
SOURCES = Path(scan.__file__).parent
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
DTYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in (*scan.KINDS, "float8_e4m3fn")]
DTYPES += DTYPES[:3] * 3  # most of the code is for these
SIZES = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 64, 64, 65, 128, 192, 512, 1025, 2049)
SPECIAL = (math.nan, math.inf, -math.inf, -0.0, -1e9, -65504.0, 3e38, 1e-42, 2.0**63, 1e300)

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype, LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
LIBC.free.argtypes = [ctypes.c_void_p]


def build(folder: Path, level: int, kernels: list[str]) -> str | None:
    """Returns the sanitizer's library, which Python must load first. None if there is none."""
    compiler = os.environ.get("CC", "cc")
    try:
        runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    if not os.path.isabs(runtime.strip()):
        return None
    sources = sorted(SOURCES.glob("_kernel*.c"))
    # Variants take long to compile, so those that will not run are only named.
    absent = {"avx512", "avx2", "portable"} - {name.replace("neon", "portable") for name in kernels}
    stub = folder / "absent.c"
    stub.write_text(
        '#include "_kernel.h"\n'
        + "".join(f'const Variant {name}_variant = {{"absent"}};\n' for name in absent)
    )
    sources = [path for path in sources if path.stem.removeprefix("_kernel_") not in absent]
    # Without -fwrapv, which Python's own flags add and which would hide overflows.
    flags = [f"-O{level}", "-g1", "-std=gnu11", "-fno-strict-aliasing", "-pthread", *SANITIZERS]
    includes = [f"-I{SOURCES}", f"-I{sysconfig.get_paths()['include']}"]
    output = ["-shared", "-fPIC", "-o", folder / "_kernel.so", "-lm"]
    subprocess.run([compiler, *flags, *includes, *sources, stub, *output], check=True)
    return runtime.strip()


def random_layout(random, most: int) -> tuple[list[int], list[int]]:
    shape = [int(size) for size in random.choice(SIZES, random.integers(0, 5))]
    if shape and most > 2**18:
        shape[random.integers(len(shape))] *= max(1, most // math.prod(shape))
    while math.prod(shape) > most:
        dim = random.integers(len(shape))
        shape[dim] = max(1, shape[dim] // 2)
    strides, reach = [0] * len(shape), 1
    order = random.permutation(len(shape)) if random.random() < 0.7 else range(len(shape))[::-1]
    for dim in order:
        step = int(random.choice([reach] * 12 + [reach + 3, 2 * reach, 0, 1, -reach, -1]))
        strides[dim], reach = step, max(reach, abs(step) * shape[dim])
    return shape, strides


def random_placement(random, shape: list[int]):
    kind = random.random()
    if kind < 0.5 or not shape:
        return place(shape, 0, None)
    if kind < 0.65:
        return place(shape, int(random.choice([1, 63, 64, 2**40 + 5, 2**62])), None)
    margins = [int(margin) for margin in random.choice([0, 0, 1, 64, 128], len(shape))]
    whole = [size + margin for size, margin in zip(shape, margins, strict=True)]
    corner = np.ravel_multi_index([margin // 2 for margin in margins], whole)
    return place(shape, int(corner), whole)


def random_values(random, dtype: np.dtype, count: int) -> np.ndarray:
    if dtype.kind != "b" and random.random() < 0.2:
        return random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    values = random.standard_normal(count) * random.choice([1, 1, 50, 1e-25, 1e20])
    for _ in range(random.integers(0, 3)):
        first = random.integers(count)
        values[first :: random.choice([3, count])] = random.choice(SPECIAL)
    return values.astype(dtype)


def try_seed(kernel, names: list[str], seed: int) -> None:
    random = np.random.default_rng(seed)
    dtype = DTYPES[random.integers(len(DTYPES))]
    # One in fifty is large enough for tasks and threads.
    most = 1_200_000 if seed % 50 == 7 else int(random.choice([70, 5000, 40_000]))
    shape, strides = random_layout(random, most)
    placement = random_placement(random, shape)
    spans = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    start, count = -sum(min(span, 0) for span in spans), 1 + sum(map(abs, spans))
    values = random_values(random, dtype, count)
    array = probes.Probe("", values[start:], tuple(shape), tuple(strides)).array
    want = decode(plain_scan.scan_array(array, placement))

    skew = int(random.choice([0, 0, 0, 1, 2, 3, 4]))
    memory = LIBC.malloc(skew + values.nbytes)
    ctypes.memmove(memory + skew, values.ctypes.data, values.nbytes)
    address = memory + skew + start * dtype.itemsize
    geometry = scan._kind(dtype), tuple(shape), tuple(strides), start, values.nbytes
    for name in names:
        kernel.use(name)
        counts = (1, 3) if array.size > 2**18 else (1,)
        (got,) = {kernel.scan(address, *geometry, lambda n=n: n, placement) for n in counts}
        wrong = probes.disagreement(decode(got), want)
        assert not wrong, f"seed {seed}: {name} has another {wrong} for {dtype} {shape} {strides}"
    LIBC.free(memory)


def try_bad_arguments(kernel) -> int:
    """Whatever one or two arguments are, the call raises or stays inside the stated storage."""
    memory = LIBC.malloc(24)
    ctypes.memset(memory, 0, 24)
    good = [memory, 0, (2, 3), (3, 1), 0, 24, lambda: 1, (0, (3, 1), 6)]
    edges = [-1, 0, 1, 2, 7, 2**31, 2**32, 2**62, 2**63 - 1, -(2**62), -(2**63), 2**63, 2**70]
    junk = [None, "text", b"", 1.5, [2, 3], (), (1,) * 67, (None, 1), object()]
    pairs = [(a, b) for a in edges for b in edges]
    placements = [(a, pair, b) for a, b in pairs[::9] for pair in pairs[::7]]
    changes = [{at: value} for at in range(1, 8) for value in junk]
    changes += [{0: value} for value in (*junk, 0, 2**70)]
    changes += [{1: value} for value in (*edges, 8, 13, 14, b"\0" * 1023, b"\0" * 1024)]
    changes += [{3: pair} for pair in pairs] + [{2: pair} for pair in pairs]
    changes += [{4: a, 5: b} for a, b in pairs if 0 <= b <= 24]
    changes += [{7: value} for value in (*placements, (0, (1,), 6), (0, [3, 1], 6))]
    # Sizes whose product wraps around, and strides whose spans cancel.
    changes += [{2: (2**32, 2**32), 3: (0, 0)}, {2: (2, 2), 3: (9, -9)}]
    refused = 0
    for change in changes:
        try:
            result = kernel.scan(*(change.get(at, value) for at, value in enumerate(good)))
        except (ValueError, TypeError, OverflowError):
            refused += 1
        else:
            assert decode(result).zeros == math.prod(change.get(2, good[2])), change
    for threads in (lambda: -5, lambda: 2**40, lambda: None, lambda: 1 // 0, None):
        try:
            result = kernel.scan(memory, 0, (2**20,), (0,), 0, 24, threads, None)
        except (TypeError, ZeroDivisionError):
            refused += 1
        else:
            assert decode(result).zeros == 2**20
    LIBC.free(memory)
    return refused


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--level", type=int, default=1, help="of optimisation")
    parser.add_argument("--kernel", choices=scan.KERNELS[:-1], action="append")
    parser.add_argument("--built", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.kernel or list(scan.KERNELS[:-1])
    if options.built is None:
        with tempfile.TemporaryDirectory() as folder:
            if not (names and (runtime := build(Path(folder), options.level, names))):
                print("the C compiler is missing, or has no sanitizers")
                return UNAVAILABLE
            # Python itself leaks at exit.
            variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
            command = [sys.executable, *sys.argv, "--built", f"{folder}/_kernel.so"]
            return subprocess.run(command, env=os.environ | variables).returncode
    kernel = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("_kernel", options.built)
    )
    kernel.use(names[0])
    refused = try_bad_arguments(kernel)
    with np.errstate(all="ignore"):
        for seed in range(options.first, options.first + options.seeds):
            try_seed(kernel, names, seed)
    print(f"{', '.join(names)}: {options.seeds} arrays agree, {refused} bad calls refused")
    return 0


if __name__ == "__main__":
    sys.exit(main())
