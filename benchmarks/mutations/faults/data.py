"""Faults in the batches and their order. They are made before the recording, as by a loader."""

import torch

from mutations.faults.planting import EARLIER, LATER, Blame, fault


@fault()
def shifted_input(job):
    for batch in job.batches[job.config.first_step :]:
        first = next(iter(batch))
        batch[first] = batch[first].roll(1, -1)
    return Blame([""], ["input data", "layout"])


@fault(LATER)
def repeated_batch(job):
    step = job.config.first_step
    job.batches.insert(step, {key: value.clone() for key, value in job.batches[step - 1].items()})
    return Blame([""], ["input data", "stale value"])


@fault(EARLIER)
def swapped_batches(job):
    step = job.config.first_step
    job.batches.insert(step, job.batches.pop(step + 1))
    return Blame([""], ["input data"])


@fault()
def shuffled_labels(job):
    for batch in job.batches[job.config.first_step :]:
        rows = len(batch["labels"])
        batch["labels"] = batch["labels"][torch.tensor(job.chance.sample(range(rows), rows))]
    return Blame([""], ["input data", "layout"])
