"""How CPU time and peak memory grow when an input becomes ten times as large.

    python benchmarks/scaling.py [--scale 1] [KIND ...]

Each size runs its kind's commands in a process of its own. A tiny input goes first, so that
neither figure has the cost of starting and importing. It needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from readers.running import run

_LINEAR = 15  # sorting, and leaving the cache, cost a little more than 10
_LEAST_MIB = 8  # less than that comes out of what the allocator holds already


def _mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(tiny, commands):
    codes = [run(words)[0] for words in tiny]
    resting, start = _mebibytes("VmRSS"), time.process_time()
    for code, words in zip(codes, commands, strict=True):
        assert (answer := run(words))[0] == code, (words, answer)
    return time.process_time() - start, _mebibytes("VmHWM") - resting


def main():
    from readers.kinds import KINDS, prepare

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--scale", type=float, default=1.0, help="times the usual sizes")
    options, steep = parser.parse_args(), []
    print("| Input | At ten times | CPU time | Ratio | Memory | Ratio |\n" + "|---" * 6 + "|")
    for name in options.kinds or KINDS:
        kind, costs = KINDS[name], []
        usual = int(kind.usual * options.scale)
        for count in usual, 10 * usual:
            with tempfile.TemporaryDirectory() as scratch:
                both = [prepare(kind, Path(scratch, str(n)), n) for n in (4, count)]
                child = [sys.executable, __file__, "--measure", json.dumps(both)]
                costs.append(json.loads(subprocess.check_output(child)))
        (seconds, memory), (more_seconds, more_memory) = costs
        ratios = more_seconds / seconds, max(more_memory, _LEAST_MIB) / max(memory, _LEAST_MIB)
        steep += [name] * (max(ratios) > _LINEAR)
        print(
            f"| {name} | {count:,} {kind.items} | {more_seconds:.1f} s | {ratios[0]:.1f} "
            f"| {more_memory:,.0f} MiB | {ratios[1]:.1f} |",
            flush=True,
        )
    return f"faster than the input: {', '.join(steep)}" if steep else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        sys.exit(main())
