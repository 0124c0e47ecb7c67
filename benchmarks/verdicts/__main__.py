"""Keeps the verdicts on the pairs of runs in tests/compare/pairs.

    PYTHONPATH=benchmarks python -m verdicts add NAME REFERENCE SUSPECT [NOISE ...] [--steps N]
    PYTHONPATH=benchmarks python -m verdicts freeze [SWITCH ...]

`freeze` writes each pair's verdict to expected.json, where `git diff` shows those that moved. It
then switches off each heuristic and constant that has no pair yet, or those that are named, and
notes the first pair whose verdict changes. One that changes none is reported.
"""

import argparse
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from verdicts.pairs import EXPECTED, PAIRS, store, unpack, verdict
from verdicts.switches import FACTORS, HEURISTICS, switched_off, switches


def first_that_needs(name: str, pairs: list[Path], verdicts: dict) -> list | None:
    for pair in pairs:
        for factor in (0.0,) if name in HEURISTICS else FACTORS:
            with switched_off(name, factor), suppress(ValueError):  # a crash shows no need
                if verdict(pair) != verdicts[pair.name]:
                    return [pair.name, factor]
    return None


def freeze(wanted: list[str]) -> int:
    before = json.loads(EXPECTED.read_text())["needs"]
    with tempfile.TemporaryDirectory() as folder:
        archives = sorted(PAIRS.glob("*.zip"), key=lambda each: each.stat().st_size)
        pairs = [unpack(each, Path(folder)) for each in archives]
        verdicts = {pair.name: verdict(pair) for pair in pairs}
        needs = {
            name: before.get(name)
            if name in before and name not in wanted
            else first_that_needs(name, pairs, verdicts)
            for name in switches()
        }
    idle = [name for name, found in needs.items() if found is None]
    needs = {name: found for name, found in needs.items() if found}
    tables = [
        f'"{title}": {{\n'
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in rows)
        + "\n}"
        for title, rows in (("verdicts", sorted(verdicts.items())), ("needs", needs.items()))
    ]
    EXPECTED.write_text("{" + ",\n".join(tables) + "}\n")
    for name in idle:
        print(f"no verdict needs {name}: delete it, or add a pair that does")
    return bool(idle)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("add")
    add.add_argument("name")
    add.add_argument("runs", type=Path, nargs="+")
    add.add_argument("--steps", type=int)
    commands.add_parser("freeze").add_argument("switches", nargs="*")
    args = parser.parse_args()
    if args.command == "freeze":
        return freeze(args.switches)
    store(PAIRS / f"{args.name}.zip", args.runs, args.steps)
    return 0


if __name__ == "__main__":
    sys.exit(main())
