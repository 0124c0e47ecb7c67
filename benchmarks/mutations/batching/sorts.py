"""The sorts of pairs, and how one seed of each is recorded and judged."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import trainprobe
from mutations.batching import forward, models, training
from mutations.batching.case import Case, NoPlace

# A fault that moves the results less than rounding does is drawn anew.
LEAST_SIZE = 1.0


class Sort(NamedTuple):
    run: Callable[[Case, str], None]
    architectures: list[str]
    faults: list[str]


_TEXT = models.DECODERS + models.ENCODERS
SORTS = {
    "accumulation": Sort(training.accumulation, _TEXT, training.ACCUMULATION),
    "padding": Sort(forward.padding, _TEXT, list(forward.PADDING)),
    "packing": Sort(forward.packing, models.DECODERS[:-1], list(forward.PACKING)),
    "decoding": Sort(forward.decoding, models.DECODERS, list(forward.DECODING)),
    "samples": Sort(forward.samples, models.OF_IMAGES, list(forward.SAMPLES)),
    "engines": Sort(forward.engines, models.LLAMA_LIKE, forward.ENGINES),
    "resuming": Sort(training.resuming, _TEXT, list(training.RESUMING)),
    "lockstep": Sort(training.lockstep, models.DECODERS, list(training.LOCKSTEP)),
    "equivalence": Sort(lambda case, run: None, _TEXT, list(training.LOCKSTEP)),
}


class Judged(NamedTuple):
    case: Case
    healthy: trainprobe.Verdict
    faulty: trainprobe.Verdict
    redrawn: int

    @property
    def is_placed(self) -> bool:
        culprit, case = self.faulty.culprit, self.case
        if culprit is None or not case.modules:
            return culprit is not None and culprit.kind in case.kinds
        return any(f"{culprit.module}.".startswith(f"{path}.") for path in case.modules)


def judge(name: str, seed: int, folder: Path) -> Judged:
    sort = SORTS[name]
    architecture = sort.architectures[seed // 2 % len(sort.architectures)]
    case = Case(seed, architecture, ["fp32", "bf16"][seed % 2], folder)
    faults = case.chance("faults").sample(sort.faults, len(sort.faults))
    case.fault = faults[0]
    if name == "equivalence":
        return Judged(case, _assert(case, "healthy"), _assert(case, "faulty"), 0)
    sort.run(case, "reference")
    sort.run(case, "healthy")
    redrawn = 0
    for case.fault in faults:
        try:
            sort.run(case, "faulty")
        except NoPlace:
            continue
        if not case.results or case.size() > LEAST_SIZE:
            break
        redrawn += 1
    reference = [folder / "reference"] * (name != "engines")
    healthy, faulty = (
        trainprobe.compare(*reference, folder / run) for run in ("healthy", "faulty")
    )
    return Judged(case, healthy, faulty, redrawn)


def _assert(case: Case, run: str) -> trainprobe.Verdict:
    suspect, batch = case.model(run), models.padded(models.sequences(3, case.generator()))
    case.plant(run, suspect, training.LOCKSTEP)
    try:
        return trainprobe.assert_equivalent(case.model("reference"), suspect, (), batch)
    except AssertionError as error:
        return error.verdict
