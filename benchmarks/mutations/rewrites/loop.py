"""Other code for clipping, the moving average and the reduction of gradients."""

import torch
import torch.distributed as dist

from mutations.job import Job, NoPlace, wide
from mutations.stages import MAX_NORM

REWRITES = {}


def stage(name: str):
    def register(function):
        def apply(job: Job) -> None:
            config = job.config
            if not {"clip": config.clip, "average": config.average, "reduce": config.ranks > 1}[
                name
            ]:
                raise NoPlace
            job.claim(f"stage {name}")
            job.stages[name] = function

        REWRITES[function.__name__] = apply
        return function

    return register


@stage("clip")
def clip_by_squares(job):
    norm = sum(wide(gradient).square().sum() for gradient in job.gradients()).sqrt()
    divisor = ((norm + 1e-6) / MAX_NORM).clamp(min=1)
    for gradient in job.gradients():
        gradient.div_(divisor)


@stage("clip")
def clip_on_the_host(job):
    norm = wide(torch.cat([gradient.flatten() for gradient in job.gradients()])).norm().item()
    if (factor := MAX_NORM / (norm + 1e-6)) < 1:
        torch._foreach_mul_(job.gradients(), factor)


@stage("average")
def average_by_lerp(job):
    for mean, weight in zip(job.averages, job.weights.values(), strict=True):
        mean.lerp_(wide(weight), 1 - job.decay)


@stage("average")
def average_by_difference(job):
    differences = torch._foreach_sub(job.averages, list(job.weights.values()))
    torch._foreach_sub_(job.averages, differences, alpha=1 - job.decay)


@stage("reduce")
def reduce_in_bf16(job):
    for gradient in job.gradients():
        sent = (gradient / job.config.ranks).to(torch.bfloat16)
        dist.all_reduce(sent)
        gradient.copy_(sent)


@stage("reduce")
def reduce_in_one_bucket(job):
    gradients = job.gradients()[::-1]
    bucket = torch.cat([gradient.flatten() for gradient in gradients]) / job.config.ranks
    dist.all_reduce(bucket)
    for gradient, part in zip(gradients, bucket.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))
