"""Damages each kind of input at random, and holds the commands to their promises.

    python benchmarks/fuzz_readers.py [--cases 1000] [--seed 0] [--keep FOLDER] [KIND ...]

A command ends with a verdict, or with a message that has the file, the cause and the remedy. It
does not hang, swell, or let a library warn. The input has a fault, and evident damage never
makes it pass. `streams` compares the two streaming JSON readers with `json.loads`.
"""

import argparse
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

from readers.damage import damage
from readers.kinds import KINDS, prepare
from readers.running import run
from readers.streams import disagreements

_ITEMS, _CPU_SECONDS, _GROWTH_KIB = 4, 10, 300 << 10
_STREAMS = "streams"
# The others repeat the formats of these in other sizes.
FUZZED = [name for name in KINDS if not re.search("ranks|names|renamed|large", name)]


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _interrupt(*_):
    sys.exit(f"no end after {_CPU_SECONDS} s")


def broken_promise(words, folder, must_not_pass):
    before, handler = _peak(), signal.signal(signal.SIGPROF, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            code, errors = run(words)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "trainprobe" in frame.filename] or frames
        return f"{type(error).__name__} at {own[-1].filename}:{own[-1].lineno}\n{error!s:.200}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    if warned:
        return f"a warning at {warned[0].filename}:{warned[0].lineno}\n{warned[0].message}"
    if _peak() - before > _GROWTH_KIB:
        return f"memory grew\nby {(_peak() - before) >> 10} MiB"
    if code == 2 and not (str(folder) in errors and re.search(r"[.?] +[A-Z`].*[.?]$", errors)):
        return f"a message lacks the file or the remedy\n{errors:.300}"
    if len(errors) > 2000:
        return f"a message has no end\n{errors:.300}"
    return "damage gave a pass" if must_not_pass and not code else ""


def campaign(name, folder, seeds):
    """Yields each seed with what went wrong, while `folder/bad` is still damaged."""
    commands = prepare(KINDS[name], folder, _ITEMS)
    files = sorted(p for p in (folder / "bad").rglob("*") if p.is_file())
    files = [p for p in files if not {".dump", ".weights"} & set(p.parts)]
    weights = [p.stat().st_size ** 0.5 for p in files]
    has_fault = run(commands[0])[0] == 1
    for seed in seeds:
        draw = random.Random(f"{name} {seed}")
        (path,) = draw.choices(files, weights)
        whole = path.read_bytes()
        is_evident = damage(path, draw)
        for words in commands:
            must_not_pass = is_evident and has_fault and words is commands[0]
            if problem := broken_promise(words, folder, must_not_pass):
                yield seed, path.name, problem
                break
        path.write_bytes(whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join([_STREAMS, *FUZZED]))
    parser.add_argument("--cases", type=int, default=1000, help="for each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--keep", type=Path, help="where to copy the inputs that fail")
    options = parser.parse_args()
    seeds, failures = range(options.seed, options.seed + options.cases), 0
    for name in (names := options.kinds or [_STREAMS, *FUZZED]):
        with tempfile.TemporaryDirectory() as scratch:
            folder, seen = Path(scratch), set()
            found = (disagreements if name == _STREAMS else partial(campaign, name))(folder, seeds)
            for seed, file, problem in found:
                failures += 1
                if (key := problem.partition("\n")[0]) not in seen:
                    seen.add(key)
                    print(f"{name}, seed {seed}, {file}: {problem}", flush=True)
                    if options.keep:
                        shutil.copytree(folder, options.keep / f"{name}-{seed}", dirs_exist_ok=True)
    print(f"{failures:,} of {len(seeds) * len(names):,} cases failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
