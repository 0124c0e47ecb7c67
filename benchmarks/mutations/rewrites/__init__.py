"""Other code for the same mathematics. A rewrite changes a job, or raises NoPlace."""

import random

from mutations.job import Job
from mutations.rewrites import functions, fusing, layers, loop, optimizers

REWRITES = layers.REWRITES | fusing.REWRITES | functions.REWRITES
REWRITES |= optimizers.REWRITES | loop.REWRITES


def rewrite(job: Job, name: str) -> None:
    job.chance = random.Random(f"{job.config.seed} {name}")
    REWRITES[name](job)
