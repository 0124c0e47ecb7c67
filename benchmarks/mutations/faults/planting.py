"""The list of faults, and the ways in which they get into a job."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mutations.job import Job, is_layer

# The steps in which a fault can start, if it needs one before or after it.
LATER, EARLIER = slice(1, None), slice(None, -1)


@dataclass
class Blame:
    """A fair module is the innermost that runs when the first wrong value appears, or the owner of
    the one weight that is hit. "other code" is fair only where no kind says more."""

    modules: list[str]
    kinds: list[str]
    all_weights: bool = False  # then any module is fair in the optimizer phase


@dataclass
class Fault:
    name: str
    plant: Callable[[Job], Blame]
    steps: slice
    may_cancel: bool  # whether a later norm or softmax can undo it
    needs: dict[str, list]  # for fields of the configuration, the values to draw from


FAULTS: dict[str, Fault] = {}


def fault(steps: slice = slice(None), may_cancel: bool = False, **needs: list):
    def register(plant):
        FAULTS[plant.__name__] = Fault(plant.__name__, plant, steps, may_cancel, needs)
        return plant

    return register


def all_weights(*kinds: str) -> Blame:
    return Blame([""], list(kinds), all_weights=True)


def pick_weight(job: Job, test=lambda weight: True) -> tuple[str, Tensor, list[str]]:
    """A layer's weight with its name, and the modules that own or read it."""
    _, module = job.pick(lambda m: is_layer(m) and test(m.weight))
    name = next(n for n, weight in job.model.named_parameters() if weight is module.weight)
    return name, module.weight, owners(job, module.weight)


def owners(job: Job, weight: Tensor) -> list[str]:
    names = [n for n, m in job.model.named_modules() if getattr(m, "weight", None) is weight]
    return names + [job.readers[name] for name in names if name in job.readers]


def instead(job: Job, stage: str, action: Callable[[Callable], object], once: bool = False) -> None:
    """In faulty steps, `action` runs for the stage. It gets the healthy stage as a function."""
    healthy = job.stages[stage]

    def run(job: Job) -> None:
        if job.step == job.config.first_step or (job.faulty and not once):
            action(lambda: healthy(job))
        else:
            healthy(job)

    job.stages[stage] = run


def before(job: Job, stage: str, action: Callable[[], object], once: bool = False) -> None:
    instead(job, stage, lambda healthy: (action(), healthy()), once)


def move(job: Job, stage: str, ahead_of: str) -> None:
    def reorder():
        names = [name for name in job.stages if name != stage]
        names.insert(names.index(ahead_of), stage)
        job.stages = {name: job.stages[name] for name in names}

    job.start = reorder
