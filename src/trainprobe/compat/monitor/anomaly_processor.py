"""Keeps the earliest events of the ranks' anomaly.json in anomaly_analyse.json."""

import argparse
import heapq
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainprobe.compat.config_section import Section
from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import write_text

_ORDER = ("step", "micro_step", "vpp_stage", "pp_stage", "call_id")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("anomaly_processor", description=__doc__)
    add = parser.add_argument
    add("-d", "--data_path", type=Path, required=True, help="the folder anomaly_detected")
    add("-o", "--out_path", type=Path, help="the folder for the result (the same)")
    add("-k", "--topk", type=int, default=8, help="how many events to keep (8)")
    add("-s", "--step_list", default="[]", help='only these steps, such as "[1, 5]"')
    options = parser.parse_args(arguments)
    try:
        _analyse(user_path(options.data_path), options.out_path, options.topk, options.step_list)
    except TrainprobeError as error:
        print(printable(f"trainprobe: {error}"), file=sys.stderr)
        return 2
    return 0


def _analyse(folder: Path, output: Path | None, count: int, listed: str) -> None:
    if count < 1:
        raise TrainprobeError(f"--topk: give a number from 1, not {count}.")
    steps = Section({"step_list": listed.strip(" []")}, "the command line").numbers("step_list")
    if (folder / "anomaly_detected").is_dir():
        folder /= "anomaly_detected"
    if not (paths := sorted(folder.glob("rank*/anomaly.json"))):
        raise TrainprobeError(
            f"{folder} has no rank*/anomaly.json. The monitor writes one when a rule fires and "
            'its alert has "dump": true.'
        )
    events = (each for path in paths for each in _events(path) if each[1]["step"] in steps)
    kept = heapq.nsmallest(count, events, key=lambda each: [each[1][name] for name in _ORDER])
    path = user_path(output or folder) / "anomaly_analyse.json"
    write_text(path, json.dumps(dict(kept), indent=1))
    lines = [*(str(event.get("message", name)) for name, event in kept), f"Wrote {path}"]
    lines.append("These are the earliest events. `trainprobe trend` ranks incidents by cause.")
    print("\n".join(map(printable, lines)))


def _events(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    entries = JsonEntries(path)
    for name, event in entries:
        if not (isinstance(event, dict) and all(type(event.get(n)) is int for n in _ORDER)):
            raise TrainprobeError(
                f"{path}: {name!r} is no event of a monitor. Is it the right file?"
            )
        yield name, event
    if entries.problem:
        warn(f"{path.parent.name}: {entries.problem}")


if __name__ == "__main__":
    sys.exit(main())
