"""CPU time and peak memory of `trainprobe compare`, as the number of calls grows.

    python benchmarks/compare_cost.py [--calls 100000 1000000] [--steps 1]

A deep stack of small blocks is recorded in fp32 and in bf16, so that every value differs and
must be judged. Calls are counted as `trainprobe show` numbers them, over all steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS_PER_BLOCK = 45


def record(folder: Path, calls: int, steps: int) -> None:
    import torch
    from torch import nn

    import trainprobe
    from trainprobe.store.reader import open_run

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

        def forward(self, x):
            return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

    for dtype in torch.float32, torch.bfloat16:
        torch.manual_seed(0)
        model = nn.Sequential(*(Block() for _ in range(12))).to(dtype)
        with trainprobe.record(model, folder / str(dtype)) as run:
            for _ in range(steps):
                for _ in range(round(calls / steps / 12 / CALLS_PER_BLOCK)):
                    model(torch.randn(16, 32).to(dtype)).square().mean().backward()
                run.step()
    process = open_run(folder / "torch.float32").processes[0]
    print(f"{sum(len(process.step(n).calls) for n in process.step_numbers):>9,} calls", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[100_000])
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--record-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record_into:
        return record(args.record_into, args.calls[0], args.steps)
    for calls in args.calls:
        with tempfile.TemporaryDirectory() as folder:
            # In another process: a child's peak memory starts from its parent's.
            sizes = "--calls", str(calls), "--steps", str(args.steps)
            subprocess.run([sys.executable, __file__, "--record-into", folder, *sizes], check=True)
            runs = f"{folder}/torch.float32", f"{folder}/torch.bfloat16"
            command = [sys.executable, "-m", "trainprobe", "compare", *runs]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                status = child.stdout.read().split()[0]
                usage = os.wait4(child.pid, 0)[2]
        seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000
        print(
            f" in {args.steps} steps: {seconds:.1f} s of CPU, {megabytes:.0f} MB, {status}",
            flush=True,
        )


if __name__ == "__main__":
    main()
