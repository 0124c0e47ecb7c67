"""Recorder time and memory per call, as one step grows from 2,000 to 200,000 calls.

    python call_cost.py [--calls N ...]

Time is CPU time less that of the same loop unrecorded. Memory is the peak of Python's heap during
a second, traced recording; tensors and the autograd graph lie outside that heap.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable

import torch

import trainprobe


def chain(calls: int) -> None:
    x = torch.ones(8)
    for _ in range(calls):
        x = x * 1.0


def slices(calls: int, allocate: Callable[..., torch.Tensor] = torch.zeros) -> None:
    table, row = allocate(calls // 2, 8), torch.ones(8)
    for index in range(calls // 2):
        table[index] = row


def filling(calls: int) -> None:
    slices(calls, torch.empty)


def backward(calls: int) -> None:
    # One graph of many chains: docs/recording.md has the limit on the depth of one.
    weight, ends = torch.ones(8, requires_grad=True), []
    for _ in range(max(1, calls // 2000)):
        x = weight
        for _ in range(min(calls // 2, 1000)):
            x = x * 1.0
        ends.append(x)
    torch.stack(ends).sum().backward()


def recorded(loop: Callable[[int], None], calls: int) -> None:
    with tempfile.TemporaryDirectory() as folder, trainprobe.record(None, folder):
        loop(calls)


def cpu_time(work: Callable[..., None], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    sizes = parser.parse_args().calls
    torch.set_num_threads(1)
    print(f"{'loop':10}{'calls':>9}{'us a call':>11}{'peak MB':>9}")
    for loop in chain, slices, filling, backward:
        recorded(loop, 100)
        for calls in sizes:
            seconds = cpu_time(recorded, loop, calls) - cpu_time(loop, calls)
            tracemalloc.start()
            recorded(loop, calls)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"{loop.__name__:10}{calls:9,}{seconds / calls * 1e6:11.1f}{peak / 1e6:9.1f}")


if __name__ == "__main__":
    main()
