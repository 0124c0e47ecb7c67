"""CPU time and peak memory of comparing two dumps in msprobe's format.

    python benchmarks/dump_cost.py [--entries 100000] [--fault] [--keep FOLDER]

The dumps are generated: statistics at level mix, forward and backward, with stacks, indented as
msprobe writes them. Every statistic of the suspect is off by rounding, so that none is skipped.
With --fault, all that it computes from the middle block on is also 2% too large.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ENTRIES_PER_BLOCK = 13


def write_dump(folder: Path, entries: int, noise: float, fault: bool) -> None:
    values, errors = random.Random(0), random.Random(1)
    forward, backward, parents, stacks = [], [], {}, {}

    def tensor(*shape, factor=1.0):
        exact = [values.uniform(2, 4), -values.uniform(2, 4), values.gauss(0, 0.01)]
        exact.append(values.uniform(90, 100))
        numbers = [factor * x * (1 + errors.gauss(0, noise)) for x in exact]
        described = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": list(shape)}
        statistics = dict(zip(("Max", "Min", "Mean", "Norm"), numbers, strict=True))
        return {**described, **statistics, "requires_grad": True}

    def call(name, parent, line, inputs, output, gradients, **more):
        entry = {"input_args": inputs, "input_kwargs": {}, "output": [output], **more}
        forward.append((name.format("forward"), entry))
        backward.append(
            (name.format("backward"), {"input": gradients[:1], "output": gradients[1:]})
        )
        for direction in "forward", "backward":
            parents[name.format(direction)] = parent and parent.format(direction)
        frame = f"File model.py, line {line}, in forward, \n x = step_{line}(x)"
        stacks.setdefault(str(line), [[], [frame] * 12])[0].append(name.format("forward"))

    x, into_x = tensor(4, 32, 64), tensor(4, 32, 64)
    for n in range(entries // ENTRIES_PER_BLOCK + 1):
        block, linear = f"Module.blocks.{n}.Block.{{}}.0", f"Module.blocks.{n}.fc.Linear.{{}}.0"
        factor = 1.02 if fault and 2 * n * ENTRIES_PER_BLOCK >= entries else 1.0
        y, z, w, out = (tensor(4, 32, 64, factor=factor) for _ in range(4))
        factor = 1.02 if fault else 1.0  # every gradient follows from the fault
        into_y, into_z, into_w, into_out = (tensor(4, 32, 64, factor=factor) for _ in range(4))
        weights = {"weight": tensor(64, 64), "bias": tensor(64)}
        call(f"Functional.linear.{n}.{{}}", linear, 0, [x, *weights.values()], y, [into_y, into_x])
        call(linear, block, 1, [x], y, [into_y, into_x], parameters=weights)
        gradients = {
            "weight": [tensor(64, 64, factor=factor)],
            "bias": [tensor(64, factor=factor)],
        }
        backward.insert(-1, (linear.format("parameters_grad"), gradients))
        call(f"Functional.gelu.{n}.{{}}", block, 2, [y], z, [into_z, into_y])
        scale = {"type": "float", "value": 0.5}
        call(f"Tensor.__mul__.{n}.{{}}", block, 3, [z, scale], w, [into_w, into_z])
        call(f"Tensor.__add__.{n}.{{}}", block, 4, [x, w], out, [into_out, into_w])
        call(block, None, 5, [x], out, [into_out, into_x], parameters={})
        own = backward[-7:]
        backward[-7:] = [own[i] for i in (6, 2, 1, 0, 3, 4, 5)]
        x, into_x = out, into_out
    header = {"task": "statistics", "level": "mix", "framework": "pytorch", "dump_data_dir": None}
    folder = folder / "step0" / "rank0"
    folder.mkdir(parents=True)
    dump = {**header, "data": dict(forward + backward[::-1])}
    for name, content in ("dump", dump), ("construct", parents), ("stack", stacks):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))


def measure(title: str, *arguments) -> None:
    command = [sys.executable, "-m", "trainprobe", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        status = job.stdout.read().partition("\n")[0]
        usage = os.wait4(job.pid, 0)[2]
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{title}: {seconds:.1f} s of CPU, {usage.ru_maxrss / 1000:.0f} MB; {status}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--fault", action="store_true")
    parser.add_argument("--keep", type=Path, help="keep the dumps here, and reuse those found")
    parser.add_argument("--write", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write is not None:
        return write_dump(args.keep, args.entries, args.write, args.fault)
    with tempfile.TemporaryDirectory() as scratch:
        names = "golden", "faulty" if args.fault else "target"
        golden, target = ((args.keep or Path(scratch)) / name for name in names)
        for folder, noise in (golden, 0.0), (target, 3e-7):
            # In a process of its own: a child's peak memory starts from its parent's.
            writer = [sys.executable, __file__, f"--entries={args.entries}", f"--write={noise}"]
            writer += ["--fault"] * (args.fault and folder is target)
            if not folder.exists():
                subprocess.run([*writer, f"--keep={folder}"], check=True)
        measure("trainprobe compare", "compare", golden, target)
        paths = "-tp", target / "step0", "-gp", golden / "step0", "-o", Path(scratch, "out")
        measure("trainprobe msprobe compare", "msprobe", "compare", *paths)


if __name__ == "__main__":
    main()
