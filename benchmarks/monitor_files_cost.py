"""Time and peak memory of `trainprobe trend` on the CSV files of msprobe's monitor.

    python benchmarks/monitor_files_cost.py [--rows 10000000] [--steps-per-file 1] [--keep FOLDER]

The files are generated: two ranks, four kinds, 500 names and six statistics. One gradient spikes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RANKS, NAMES, SPIKING = 2, 500, 123
STATISTICS = "norm,min,max,mean,nans,zeros"
KINDS = "actv", "actv_grad", "grad_unreduced", "grad_reduced"


def write_files(folder: Path, steps: int, per_file: int) -> None:
    for rank in range(RANKS):
        own = folder / f"Dec03_21-34-40-rank{rank}-0123abcd"
        own.mkdir(parents=True)
        for number, kind in enumerate(KINDS):
            is_reduced, has_calls = kind == "grad_reduced", kind.startswith("actv")
            values = np.random.default_rng([number, 0 if is_reduced else rank])
            norms = np.exp(values.normal(0, 0.1, (steps, NAMES)))
            norms[steps // 2, SPIKING] *= 100 if is_reduced else 1
            end, micro = ("output", "0,") if has_calls else ("weight", "")
            header = f"vpp_stage,name,step,{'micro_step,' * has_calls}{STATISTICS},shape,dtype\n"
            for first in range(0, steps, per_file):
                lines = (
                    f"0,decoder.layers.{n}.mlp.linear_fc1.{end},{step},{micro}{x:.6f},{-x / 9:.6f},"
                    f'{x / 8:.6f},{x / 999:.6f},0,0.000000,"[1024, 4096]",torch.float32\n'
                    for step in range(first, min(first + per_file, steps))
                    for n, x in enumerate(norms[step].tolist())
                )
                path = own / f"{kind}_{first}-{first + per_file - 1}.csv"
                path.write_text(header + "".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--steps-per-file", type=int, default=1)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    steps = options.rows // (RANKS * NAMES * len(KINDS))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch, "monitor_output")
        if not folder.exists():
            write_files(folder, steps, options.steps_per_file)
        command = [sys.executable, "-m", "trainprobe", "trend", str(folder), "--json"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            found = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    culprit = found["culprit"]
    assert culprit["step"] == steps // 2 and f".{SPIKING}." in culprit["name"], culprit
    print(
        f"{found['rows']:,} rows: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{usage.ru_maxrss / 1024:,.0f} MiB"
    )


if __name__ == "__main__":
    main()
