"""CPU time and peak memory of `trainprobe compare`, as the number of calls grows.

    python benchmarks/compare_cost.py [blocks:100000 steps:250 generation:50000] [--also PYTHON]

Each workload is recorded in two dtypes, so that every value differs and must be judged.

    blocks:N      N calls of small MLP blocks in one step, with backward; fp32 and bf16
    autocast:N    The same, with the second run under autocast, so that the runs' calls differ
    steps:N       N steps of SGD on 80 layers; fp32 and fp64
    generation:N  N calls of a model on its own output, in one step; fp32 and fp64

With --also, another installation records the runs, and compares them too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS_PER_BLOCK = 45


def record(workload: str, folder: Path) -> None:
    import torch
    from torch import nn

    import trainprobe

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

        def forward(self, x):
            return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

        def forward(self, x):
            return (self.linear(x) * 0.5 + x).tanh()

    def blocks(count, name, is_other):
        dtype = torch.bfloat16 if is_other and kind == "blocks" else torch.float32
        model = nn.Sequential(*(Block() for _ in range(12))).to(dtype)
        with trainprobe.record(model, name):
            for _ in range(round(count / 12 / CALLS_PER_BLOCK)):
                with torch.autocast("cpu", enabled=is_other and kind == "autocast"):
                    y = model(torch.randn(16, 32).to(dtype))
                y.square().mean().backward()

    def steps(count, name, is_other):
        dtype, x = torch.float64 if is_other else torch.float32, torch.randn(4, 8)
        layers = (each for _ in range(40) for each in (nn.Linear(8, 8), nn.LayerNorm(8)))
        model, x = nn.Sequential(*layers).to(dtype), x.to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 1e-5)
        with trainprobe.record(model, name):
            for _ in range(count):
                model(x).tanh().pow(2).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    def generation(count, name, is_other):
        dtype, x = torch.float64 if is_other else torch.float32, torch.randn(4, 8)
        model, x = Cell().to(dtype), x.to(dtype)
        with trainprobe.record(model, name), torch.no_grad():
            for _ in range(count):
                x = model(x)

    kind, count = workload.split(":")
    run = {"blocks": blocks, "autocast": blocks, "steps": steps, "generation": generation}[kind]
    for name in "reference", "suspect":
        torch.manual_seed(0)
        run(int(count), folder / name, name == "suspect")


def compare(python: str, folder: str) -> str:
    runs = f"{folder}/reference", f"{folder}/suspect"
    command = [python, "-m", "trainprobe", "compare", *runs, "--workers", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as child:
        status = child.stdout.read().split()[0]
        usage = os.wait4(child.pid, 0)[2]
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000
    return f"{seconds:.1f} s of CPU, {megabytes:.0f} MB, {status}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["blocks:100000"])
    parser.add_argument("--also", metavar="PYTHON")
    parser.add_argument("--record-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record_into:
        return record(args.workloads[0], args.record_into)
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            # In another process: a child's peak memory starts from its parent's.
            recorder = args.also or sys.executable
            subprocess.run([recorder, __file__, workload, "--record-into", folder], check=True)
            for python in filter(None, (sys.executable, args.also)):
                print(f"{workload} with {python}: {compare(python, folder)}", flush=True)


if __name__ == "__main__":
    main()
