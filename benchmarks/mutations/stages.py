"""What a healthy step does after its backward pass."""

import torch
import torch.distributed as dist

from mutations.job import Job

MAX_NORM = 1.0
LOSS_SCALE = 1024.0


def gather(job: Job) -> None:
    if job.config.masters:
        for name, weight in job.model.named_parameters():
            job.weights[name].grad = None if weight.grad is None else weight.grad.float()


def reduce(job: Job) -> None:
    if job.config.ranks > 1:
        for gradient in job.gradients():
            dist.all_reduce(gradient)
            gradient.div_(job.config.ranks)


def unscale(job: Job) -> None:
    if job.config.clip:  # otherwise the scaler's step does it
        job.scaler.unscale_(job.optimizer)


def clip(job: Job) -> None:
    if job.config.clip:
        torch.nn.utils.clip_grad_norm_(job.weights.values(), MAX_NORM)


def update(job: Job) -> None:
    job.scaler.step(job.optimizer)
    job.scaler.update()


def scatter(job: Job) -> None:
    if job.config.masters:
        for name, weight in job.model.named_parameters():
            weight.copy_(job.weights[name])


def average(job: Job) -> None:
    if job.config.average:
        for mean, weight in zip(job.averages, job.weights.values(), strict=True):
            mean.mul_(job.decay).add_(weight, alpha=1 - job.decay)


def clear(job: Job) -> None:
    job.optimizer.zero_grad()
    job.model.zero_grad()


STAGES = {
    stage.__name__: stage
    for stage in (gather, reduce, unscale, clip, update, scatter, average, clear)
}
