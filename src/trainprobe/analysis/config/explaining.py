"""Chooses the differences of two configurations that could explain a comparison's finding."""

from trainprobe.analysis.config.comparison import compare_configs
from trainprobe.schema.config import ERROR, Difference
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Cause, Outcome
from trainprobe.schema.run import Run
from trainprobe.store.config import read_config
from trainprobe.store.layout import config_file

_KERNELS = ("switches", "environment", "packages")
_DRAWS = ("seeds", "hyperparameters", "packages")
_BY_CAUSE = {
    Cause.INPUT.value: _DRAWS,
    Cause.WEIGHTS.value: _DRAWS,
    Cause.RANDOM.value: _DRAWS,
    Cause.PRECISION.value: (*_KERNELS, "hyperparameters"),
    Cause.OPERATOR.value: (*_KERNELS, "devices"),
    Cause.COLLECTIVE.value: ("environment", "packages", "devices"),
    Cause.NAN.value: (*_KERNELS, "hyperparameters"),
    Cause.OVERFLOW.value: (*_KERNELS, "hyperparameters"),
    Cause.UNRECORDED.value: (*_KERNELS, "hyperparameters"),
    Cause.RAISED.value: (*_KERNELS, "hyperparameters"),
    Cause.LOST_UPDATES.value: (*_KERNELS, "hyperparameters"),
    Cause.EQUAL_SEEDS.value: _DRAWS,
}
# Switches such as autocast and TF32 decide the rounding, which the verdict has ruled out.
_OTHERWISE = ("hyperparameters", "environment", "packages")


def explaining_differences(outcome: Outcome, reference: Run, suspect: Run) -> list[Difference]:
    """Empty where a run has no readable configuration: the verdict does not rest on it."""
    culprit = outcome.culprit
    if culprit is not None:
        rank, topics = culprit.rank, _BY_CAUSE.get(culprit.kind, _OTHERWISE)
        if culprit.phase == "optimizer":
            topics = ("optimizers", *topics)
    elif outcome.status == "rounding":
        rank, topics = min(suspect.processes, default=0), _KERNELS
    else:
        return []
    try:
        a, b = (read_config(config_file(run.path, rank)) for run in (reference, suspect))
    except (TrainprobeError, OSError):
        return []
    found = compare_configs({rank: a}, {rank: b}).differences
    return [
        each
        for each in found
        if each.topic in topics and (each.level == ERROR or (culprit and _may_matter(each)))
    ]


def _may_matter(warning: Difference) -> bool:
    """A seed that nobody set, a flag that one side lacks, or other hardware."""
    is_one_sided = warning.topic == "hyperparameters" and None in (warning.a, warning.b)
    return is_one_sided or warning.topic in ("seeds", "devices")
