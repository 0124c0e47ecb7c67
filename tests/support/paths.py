"""Where the repository and the third-party samples are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS, BENCHMARKS = ROOT / "tests", ROOT / "benchmarks"
JOBS = TESTS / "support" / "jobs"
SHARED_SAMPLES = ROOT.parent / "shared" / "samples"  # tests that need them skip without
