"""Wall time and memory of `trainprobe compare`, as the number of ranks grows.

    python benchmarks/many_ranks.py [--ranks 128 256 512 1024] [--calls 2000]

One rank of a model with all-reduces between its layers is recorded in fp32 and in bf16, so that
every value differs, and copied to the others. One rank of the suspect has a fault in its last
layer. Memory is the peak of the summed resident sizes of the command and its workers (Linux).
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import trainprobe
from trainprobe.store import frames, layout
from trainprobe.store.reader import open_run

CALLS_PER_LAYER = 41


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        y = self.linear(x).tanh()
        dist.all_reduce(y.data, dist.ReduceOp.AVG)
        return self.norm(x + y)


def record_one_rank(folder: Path, ranks: int, calls: int, dtype, eps: float = 1e-5) -> Path:
    """Equal ranks average to their own value, so a backend that does nothing is exact."""
    torch.manual_seed(0)
    layers = [Layer() for _ in range(-(-calls // CALLS_PER_LAYER))]
    model, x = nn.Sequential(*layers, nn.LayerNorm(32, eps)).to(dtype), torch.randn(16, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with trainprobe.record(model, folder):
            (model(x.to(dtype)).float() * x).mean().backward()
            optimizer.step()
    finally:
        dist.destroy_process_group()
    return layout.rank_file(folder, 0)


def copy_rank(source: Path, folder: Path, ranks) -> None:
    data = source.read_bytes()
    with source.open("rb") as file:
        first = next(frames.scan(file, frames.PREAMBLE.size, len(data)))
    header = msgspec.msgpack.decode(data[first.offset : first.offset + first.length])
    folder.mkdir(exist_ok=True)
    for rank in ranks:
        own = frames.pack(frames.FrameType.HEADER, msgspec.msgpack.encode({**header, "rank": rank}))
        rest = data[first.offset + first.length :]
        layout.rank_file(folder, rank).write_bytes(data[: frames.PREAMBLE.size] + own + rest)


def generate(folder: Path, ranks: int, calls: int) -> tuple[Path, Path, int]:
    """The two runs, and the rank with the fault."""
    reference, suspect, faulty = folder / "reference", folder / "suspect", ranks * 3 // 4
    copy_rank(record_one_rank(folder / "a", ranks, calls, torch.float32), reference, range(ranks))
    copy_rank(record_one_rank(folder / "b", ranks, calls, torch.bfloat16), suspect, range(ranks))
    copy_rank(record_one_rank(folder / "c", ranks, calls, torch.bfloat16, 0.1), suspect, [faulty])
    return reference, suspect, faulty


def resident(process: psutil.Process) -> int:
    try:
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024])
    parser.add_argument("--calls", type=int, default=2000)
    args = parser.parse_args()
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as scratch:
            reference, suspect, faulty = generate(Path(scratch), ranks, args.calls)
            calls = len(open_run(suspect).step(0, 0).calls)
            command = [sys.executable, "-m", "trainprobe", "compare", reference, suspect, "--json"]
            started, peak = time.perf_counter(), 0
            job = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            while job.poll() is None:
                peak = max(peak, resident(job))
                time.sleep(0.2)
            seconds, found = time.perf_counter() - started, json.load(job.stdout)["culprit"]
            print(
                f"{ranks:,} ranks of {calls:,} calls: {seconds:.1f} s, {peak / 1e6:.0f} MB; "
                f"blames rank {found['rank']} (planted on {faulty}): {found['reason']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
