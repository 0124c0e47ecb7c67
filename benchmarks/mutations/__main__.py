"""How often compare() places a planted fault, and how often it blames a healthy run.

    PYTHONPATH=benchmarks python -m mutations --seeds 0 40 [--architectures llama bart]

Each seed gives one healthy pair and one faulty pair. The reference is fp32; the suspect's
precision, attention, checkpointing and optimizer implementation are drawn at random for both.
An inconclusive verdict on a healthy pair counts as a false alarm.
"""

import argparse
import json
import random
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import trainprobe
from mutations.architectures import ARCHITECTURES
from mutations.faults import FAULTS
from mutations.training import PRECISIONS, Configuration, has_effect, record


def draw(seed: int, names: list[str], steps: int) -> tuple[Configuration, Configuration, list[str]]:
    """The reference, the healthy suspect, and faults in the order in which to try them."""
    chance = random.Random(seed)
    precision = chance.choice(PRECISIONS)
    # Adam's epsilon is zero in fp16, so nobody trains that way.
    optimizer = "sgd" if precision == "fp16" else chance.choice(["adamw", "adamw", "sgd"])
    dropout, clip = chance.choice([0.0, 0.1]), chance.random() < 0.5
    reference = Configuration(names[seed % len(names)], seed, optimizer, dropout, clip, steps)
    suspect = replace(
        reference,
        precision=precision,
        attention=chance.choice(["sdpa", "eager"]),
        checkpointing=chance.random() < 0.25,
        implementation=chance.choice(["", "", "foreach", "fused"]),
    )
    if (optimizer, suspect.implementation) == ("sgd", "fused") and precision in ("bf16", "fp16"):
        # Not healthy: PyTorch 2.13's fused SGD on CPU leaves 16-bit weights as they were.
        suspect = replace(suspect, implementation="foreach")
    return reference, suspect, chance.sample(list(FAULTS), len(FAULTS))


def record_seed(seed: int, folder: Path, args: argparse.Namespace) -> dict:
    label = folder / "label.json"
    if not label.exists():
        reference, healthy, faults = draw(seed, args.architectures, args.steps)
        healthy = replace(healthy, device=args.device)
        options = {"depth": args.depth, "overwrite": True, "random_on_cpu": args.device != "cpu"}
        for fault in faults:
            try:
                blamed = record(replace(healthy, fault=fault), folder / "faulty", **options)
                break
            except IndexError:  # this architecture has no place for the fault
                continue
        if fault == "wrong_kernel":
            reference = replace(reference, fault=fault, broken=False)
            healthy = replace(healthy, fault=fault, broken=False)
        record(reference, folder / "reference", **options)
        record(healthy, folder / "healthy", **options)
        label.write_text(json.dumps({**vars(healthy), "fault": fault, "blamed": blamed}))
    return json.loads(label.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 40), metavar=("FIRST", "END"))
    parser.add_argument("--architectures", nargs="+", default=list(ARCHITECTURES))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--depth", default="operators")
    parser.add_argument("--device", default="cpu", help="of the suspects")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse those found")
    parser.add_argument("--verbose", action="store_true", help="print each wrong verdict")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    planted, missed, alarms = Counter(), Counter(), 0
    inert = 0
    for seed in range(*args.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.keep or Path(scratch)) / str(seed)
            label = record_seed(seed, folder, args)
            healthy = trainprobe.compare(folder / "reference", folder / "healthy")
            faulty = trainprobe.compare(folder / "reference", folder / "faulty")
            if faulty.culprit is None and label["fault"] != "optimizer_setting":
                config = Configuration(**{k: v for k, v in label.items() if k != "blamed"})
                inert += not has_effect(config, Path(scratch, "plain"))
        alarm = healthy.status not in ("identical", "rounding")
        miss = faulty.culprit is None or faulty.culprit.module not in label["blamed"]
        planted[label["fault"]] += 1
        missed[label["fault"]] += miss
        alarms += alarm
        for wrong, title, verdict in ((alarm, "false alarm", healthy), (miss, "missed", faulty)):
            if wrong:
                print(f"{title}: {' '.join(map(str, label.values()))}", flush=True)
                if args.verbose:
                    print(verdict)
    total = planted.total()
    print(f"placed {total - missed.total()}/{total}, false alarms {alarms}/{total}")
    print(f"{inert} of the missed faults change no gradient")
    for fault, count in sorted(planted.items()):
        print(f"  {fault:20} missed {missed[fault]} of {count}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
