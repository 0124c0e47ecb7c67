"""Whether the first finding is the planted slowdown, and whether mending it gains as promised.

    python benchmarks/slowdowns.py [--device cuda] [--keep FOLDER] [PLANT ...]

Each training is profiled with `trainprobe run --profile`. Then its steps and those of its mended
twin take turns without a profiler, and the gain is the difference of their medians.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import slowed_training

_STEPS, _TOLERANCE = 3, 0.25


def findings(plant: str, device: str, folder: Path) -> list[dict]:
    command = [sys.executable, "-m", "trainprobe"]
    script = [slowed_training.__file__, "--plant", plant, "--device", device]
    options = ["--profile", "--steps", "9-11", "-o", folder]
    subprocess.run([*command, "run", *options, *script], check=True, capture_output=True)
    return json.loads(subprocess.check_output([*command, "profile", folder, "--json"]))["findings"]


def step_times(plant: str, device: str) -> list[float]:
    """In ms: planted, and mended."""
    trainings = [slowed_training.training(plant, device, is_mended) for is_mended in (False, True)]
    times: list[list[float]] = [[], []]
    for _ in range(16 if device == "cpu" else 6):
        for own, training in zip(times, trainings, strict=True):
            next(training)  # takes up what the other has left on the device
            start = time.perf_counter()
            for _ in range(_STEPS):
                next(training)
            own.append(1000 * (time.perf_counter() - start) / _STEPS)
    return [statistics.median(own[1:]) for own in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="keep the traces here")
    args = parser.parse_args()
    plants = ["", *slowed_training.ANYWHERE, *slowed_training.ON_A_GPU * (args.device != "cpu")]
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        for plant in args.plants or plants:
            folder = Path(args.keep or scratch, plant.replace(" ", "-") or "healthy")
            found = findings(plant, args.device, folder)
            slow, mended = step_times(plant, args.device)
            kind, promised = (found[0]["kind"], found[0]["time_us"] / 1000) if found else ("", 0)
            if plant in ("", "hidden"):
                is_right = not found
            else:
                is_right = kind == plant and abs(slow - mended - promised) <= _TOLERANCE * promised
            wrong += not is_right
            print(
                f"{plant or 'healthy':19} {slow:6.1f} ms; first: {kind or 'none':19} promised "
                f"{promised:6.1f} ms, gained {slow - mended:6.1f}{'' if is_right else '  WRONG'}",
                flush=True,
            )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
