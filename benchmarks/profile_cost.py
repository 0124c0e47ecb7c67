"""What `trainprobe profile` costs.

python benchmarks/profile_cost.py hta FOLDER PYTHON   # PYTHON has HolisticTraceAnalysis
python benchmarks/profile_cost.py records | large | ranks
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""


def cost(*command: object) -> tuple[float, float]:
    """Seconds of CPU, and megabytes of the largest process."""
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[:4]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def ours(path: object) -> tuple[float, float]:
    return cost(sys.executable, "-m", "trainprobe", "profile", path, "--workers", 1)


def against_hta(folder: str, python: str) -> None:
    runs = [(ours(folder), cost(python, "-c", HTA, folder)) for _ in range(5)]
    own, theirs = (sorted(side)[2] for side in zip(*runs, strict=True))
    print("trainprobe {:.2f} s, {:.0f} MB; HTA {:.2f} s, {:.0f} MB".format(*own, *theirs))
    print(f"{theirs[0] / own[0]:.1f} times as fast (medians of 5)")


def write_trace(path: Path, rank: int, calls: int) -> None:
    """An operator, a launch, a kernel and a flow for each call, as torch.profiler writes them."""
    host, device = '"pid":4242,"tid":4242', '"pid":0,"tid":7'
    with path.open("w") as file:
        file.write(json.dumps({"distributedInfo": {"rank": rank}})[:-1] + ',"traceEvents":[\n')
        for n in range(calls):
            at, name = 10**9 + 40 * n, "ncclAllReduce" if n % 50 == 49 else f"gemm_{n % 300}"
            if n % 1000 == 0:
                file.write(
                    f'{{"ph":"X","cat":"user_annotation","name":"ProfilerStep#{n // 1000}",'
                    f'{host},"ts":{at},"dur":40000}},\n'
                )
            file.write(
                f'{{"ph":"X","cat":"cpu_op","name":"aten::op{n % 90}",{host},"ts":{at}.125,'
                f'"dur":12.5,"args":{{"External id":{n},"Input Dims":[[8,512],[512,512]]}}}},\n'
                f'{{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel",{host},'
                f'"ts":{at + 2}.5,"dur":4.25,"args":{{"External id":{n},"correlation":{n}}}}},\n'
                f'{{"ph":"s","id":{n},{host},"ts":{at + 2}.5,"cat":"ac2g","name":"ac2g"}},\n'
                f'{{"ph":"X","cat":"kernel","name":"{name}",{device},"ts":{at + 9}.75,"dur":30.5,'
                f'"args":{{"stream":7,"correlation":{n},"grid":[64,1,1],"block":[128,1,1]}}}},\n'
                f'{{"ph":"f","id":{n},{device},"ts":{at + 9}.75,"cat":"ac2g","name":"ac2g"}},\n'
            )
        file.write('{"ph":"i","name":"end","ts":0}]}')


def large(folder: Path) -> None:
    write_trace(path := folder / "trace.json", 0, 1_600_000)
    print("{:.2f} GB: {:.1f} s, {:.0f} MB".format(path.stat().st_size / 1e9, *ours(path)))


def ranks(folder: Path) -> None:
    for count in 8, 256:
        for rank in range(count):
            write_trace(folder / f"{rank}.json", rank, 10_000)
        print("{} ranks of 50,000 events: {:.1f} s, {:.0f} MB".format(count, *ours(folder)))


def records(folder: Path, count: int = 4_000_000) -> None:
    import numpy as np

    from trainprobe.formats.profiles.memory_records import MAGIC, RECORD, SIZE, decode_records

    rows = np.zeros(count, RECORD)
    rows["magic"], rows["length"], rows["size"] = MAGIC, 48, np.arange(count)
    data = np.zeros((count, SIZE), np.uint8)
    data[:, : RECORD.itemsize] = rows.view(np.uint8).reshape(count, -1)
    for number, piece in enumerate(np.array_split(data.ravel(), 101)):  # cut inside records
        piece.tofile(folder / f"unaging.additional.task_memory_info.slice_{number}")
    times = []
    for _ in range(5):
        start = time.perf_counter()
        decoded, lost = decode_records(folder)
        times.append(time.perf_counter() - start)
        assert not lost and (decoded["size"] == rows["size"]).all()
    print(f"{count / sorted(times)[2] / 1e6:.1f} million records a second (median of 5)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["hta"]:
        against_hta(*sys.argv[2:])
    elif work := {"records": records, "large": large, "ranks": ranks}.get("".join(sys.argv[1:])):
        with tempfile.TemporaryDirectory() as scratch:
            work(Path(scratch))
    else:
        sys.exit(__doc__)
