"""Puts runs and histories through accidents, and counts what must never happen.

    PYTHONPATH=benchmarks python -m accidents [CAMPAIGN ...] [--seed N]

A fault is a lost or wrong step, a changed training, a pass on what is not whole, a traceback, a
hang, or 2 GB of memory. `--small-disk` names a folder on a file system of about 1 MB.
"""

import argparse
import resource
import sys
import tempfile
import warnings
from pathlib import Path
from random import Random

from accidents import afterwards, payloads, signals, subjects, while_writing
from accidents.commands import Findings

MEMORY = 2 << 30


def changed_payloads(findings, scratch, random, count):
    pairs = subjects.of_one_rank(scratch) + subjects.of_two_ranks(scratch)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY, resource.RLIM_INFINITY))
    payloads.fuzz(findings, pairs, scratch, random, count)


CAMPAIGNS = {
    "kills": (while_writing.kills, 100),
    "full-disks": (while_writing.full_disks, 60),
    "readers": (while_writing.readers, 6),
    "second-jobs": (while_writing.second_jobs, 60),
    "truncations": (afterwards.truncations, 1),
    "flips": (afterwards.flips, 600),
    "signals": (signals.interruptions, 32),
    "payloads": (changed_payloads, 2000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaigns", nargs="*", help=", ".join(CAMPAIGNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="cases; for truncations, the stride")
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tests = Path(__file__).parents[2] / "tests"  # which know how to make jobs, dumps and captures
    sys.path.append(str(tests))
    faults = 0
    for name in options.campaigns or CAMPAIGNS:
        (campaign, count), findings = CAMPAIGNS[name], Findings()
        more = [options.small_disk] * (name == "full-disks")
        with tempfile.TemporaryDirectory() as scratch:
            campaign(findings, Path(scratch), Random(options.seed), options.count or count, *more)
        print(f"{name}: {findings}", flush=True)
        faults += findings.faults.total()
    return 1 if faults else 0


sys.exit(main())
