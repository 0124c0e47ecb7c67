"""How often a fault is placed between runs that batch the same work differently.

    PYTHONPATH=benchmarks python -m mutations.batching --seeds 0 40 [--sorts decoding packing]

Each seed gives one healthy pair and one faulty pair of each sort, in fp32 if it is even and in bf16
if it is odd. An inconclusive verdict on a healthy pair counts as not passed.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch

from mutations.batching.sorts import SORTS, Judged, judge

COLUMNS = [
    "pairs",
    "placed",
    "elsewhere",
    "inconclusive",
    "passed",
    "healthy not passed",
    "redrawn",
]


def counts(judged: Judged) -> Counter:
    status = {"diverged": "elsewhere", "inconclusive": "inconclusive"}.get(judged.faulty.status)
    found = Counter(["pairs", "placed" if judged.is_placed else status or "passed"])
    return found + Counter(
        {"healthy not passed": not judged.healthy.passed, "redrawn": judged.redrawn}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 40), metavar=("FIRST", "END"))
    parser.add_argument("--sorts", nargs="+", default=list(SORTS), choices=list(SORTS))
    parser.add_argument("--keep", type=Path, help="keep the runs here")
    args, table = parser.parse_args(), {}
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    for name in args.sorts:
        for seed in range(*args.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                judged = judge(name, seed, (args.keep or Path(scratch)) / f"{name}-{seed}")
            case = judged.case
            table.setdefault((name, case.precision), Counter()).update(counts(judged))
            title = f"{name} {seed} {case.architecture} {case.precision} {case.remarks}"
            if not judged.healthy.passed:
                print(
                    f"ALARM {title}", *str(judged.healthy).splitlines()[:4], sep="\n  ", flush=True
                )
            if not judged.is_placed:
                title += f" {case.fault} in {case.modules}"
                print(f"MISS {title}", *str(judged.faulty).splitlines()[:4], sep="\n  ", flush=True)
    print(f"\n{'':20}", *COLUMNS, sep="  ")
    for (name, precision), row in table.items():
        print(f"{name:15} {precision}", *(f"{row[x]:{len(x)}}" for x in COLUMNS), sep="  ")


if __name__ == "__main__":
    main()
