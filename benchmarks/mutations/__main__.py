"""How often compare() places and names a planted fault, and how often it blames a healthy run.

    PYTHONPATH=benchmarks python -m mutations --seeds 0 40 [--architectures held-out llama]

Each seed gives one healthy pair and one faulty pair. The reference is fp32. The suspect's
precision, attention, checkpointing, optimizer implementation and up to three equivalent rewrites
are drawn at random for both. An inconclusive verdict on a healthy pair counts as an alarm.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import trainprobe
from mutations.scoring import Score


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 40), metavar=("FIRST", "END"))
    parser.add_argument(
        "--architectures", nargs="+", default=["tuned"], help="names, or tuned, held-out or all"
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--depth", default="operators")
    parser.add_argument("--device", default="cpu", help="of the suspects")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse those found")
    parser.add_argument("--verbose", action="store_true", help="print each wrong verdict in full")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    options = {"names": args.architectures, "steps": args.steps}
    options |= {"depth": args.depth, "device": args.device}
    score, trainer = Score(args.verbose), None
    with ExitStack() as stack:
        for seed in range(*args.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                folder = (args.keep or Path(scratch)) / str(seed)
                path = folder / "label.json"
                if not path.exists():
                    # Not at the top: scoring kept runs needs neither torch nor transformers.
                    from mutations.ranks import Trainer
                    from mutations.seeds import record_seed

                    trainer = trainer or stack.enter_context(closing(Trainer()))
                    path.write_text(json.dumps(record_seed(trainer, seed, folder, **options)))
                healthy = trainprobe.compare(folder / "reference", folder / "healthy")
                faulty = trainprobe.compare(folder / "reference", folder / "faulty")
                score.add(json.loads(path.read_text()), healthy, faulty)
    score.report()
    return 0


if __name__ == "__main__":
    sys.exit(main())
