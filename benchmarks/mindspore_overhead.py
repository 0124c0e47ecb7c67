"""MindSpore's step time while recording, as a multiple of the plain step time.

    python mindspore_overhead.py {small,medium} [--one-thread] [--rounds N]

`small` is host-bound, and `medium` compute-bound. Both are a transformer
encoder in PyNative mode, forward and backward. The best round's wall time is used; closing the
record counts. MindSpore's threads spin while they wait, so measure on idle cores. On busy ones,
--one-thread runs its kernels in the calling thread, and takes that thread's CPU time.
"""

import argparse
import contextlib
import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

import trainprobe

# width, layers, sequence length, steps in one timed round
WORKLOADS = {"small": (64, 4, 32, 5), "medium": (512, 2, 256, 2)}
CASES: dict[str, dict[str, Any]] = {
    "operators": {},
    "modules": {"depth": "modules"},
    "unselected": {"steps": "1000"},
}


def build(width: int, layers: int, length: int) -> tuple[Any, Callable[[], None]]:
    trainprobe.seed_everything(0, deterministic=False)
    blocks = [ms.nn.TransformerEncoderLayer(width, 8, 3 * width, 0.0) for _ in range(layers)]
    model = ms.nn.SequentialCell(blocks).set_train()
    x = ms.Tensor(np.random.normal(size=(length, 2, width)), ms.float32)
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first kernel
        ms.ops.Reshape()(x, (-1,))
    gradients_of = ms.grad(lambda x: model(x).abs().mean(), None, model.trainable_params())

    def step() -> None:
        gradients_of(x)[0].asnumpy()  # waits for the kernels

    return model, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--one-thread", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*matched nothing")
    *sizes, steps = WORKLOADS[options.workload]
    clock = time.thread_time if options.one_thread else time.perf_counter
    if options.one_thread:
        ms.device_context.cpu.op_tuning.threads_num(1)
        ms._c_expression.disable_multi_thread()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # MindSpore leaves files where it runs
        model, step = build(*sizes)
        step()
        best = dict.fromkeys(("plain", *CASES), float("inf"))
        for name in [*best] * options.rounds:
            recorder = None
            if name in CASES:
                recorder = trainprobe.record(model, name, overwrite=True, **CASES[name])
            start = clock()
            with recorder or contextlib.nullcontext():
                for _ in range(steps):
                    step()
                    if recorder:
                        recorder.step()
            best[name] = min(best[name], (clock() - start) / steps)
        size = Path("operators", "rank0.trainprobe").stat().st_size / steps
    result = {name: round(best[name] / best["plain"], 2) for name in CASES}
    print(json.dumps({"plain_ms": round(1e3 * best["plain"], 1), **result, "kB": size // 1000}))


if __name__ == "__main__":
    main()
