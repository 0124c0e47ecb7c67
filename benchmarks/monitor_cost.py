"""What monitoring and `trend` cost.

python benchmarks/monitor_cost.py time [MEASURES]   # overhead.py's medium, with an AdamW step
python benchmarks/monitor_cost.py device [MEASURES] # overhead.py's large, on a GPU
python benchmarks/monitor_cost.py long              # 100,000 steps, then `trend` on their rows
"""

import resource
import statistics
import sys
import tempfile
from functools import partial

import torch
from overhead import WORKLOADS, cost_of
from profile_cost import cost

import trainprobe
from trainprobe.capture.monitor.persistent import PERIOD


def step_time(build, device: str, folder: str, measures: str = "default") -> None:
    model, forward_and_backward = build(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def work(_: int) -> None:
        forward_and_backward()
        optimizer.step()

    def timed() -> float:
        return cost_of(work, 0, device)[0]

    ratios = []
    count = PERIOD + 1  # the optimizer's state is read once in a period
    for _ in range(7):  # in turn, since the machine's speed wanders
        plain = [timed() for _ in range(count)][1:]
        with trainprobe.monitor(model, optimizer, folder, measures=measures, overwrite=True):
            watched = [timed() for _ in range(count)][1:]
        ratios.append(sum(watched) / sum(plain))
    low, middle, high = statistics.quantiles(ratios)
    print(f"{middle:.3f}x the step time (quartiles {low:.3f} and {high:.3f})")


def long_run(folder: str) -> None:
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(13)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=True)
    with trainprobe.monitor(model, optimizer, folder):
        for step in range(1, 100_001):
            optimizer.zero_grad()
            (model(torch.randn(8, 8)) - torch.randn(8, 8)).square().mean().backward()
            optimizer.step()
            if step in (1_000, 10_000, 100_000):
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(f"after {step:,} steps: {peak:.1f} MB")
    seconds, _ = cost(sys.executable, "-m", "trainprobe", "trend", folder)
    print(f"trend on {100_000 * 26 * 4 - 26:,} rows: {seconds:.1f} s of CPU")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        work = {
            "time": partial(step_time, WORKLOADS["medium"][0], "cpu"),
            "device": partial(step_time, partial(WORKLOADS["large"][0], updates=False), "cuda"),
            "long": long_run,
        }.get("".join(sys.argv[1:2]))
        work(scratch, *sys.argv[2:]) if work else sys.exit(__doc__)
