"""Faults in data-parallel training on two ranks."""

import torch.distributed as dist

from mutations.faults.planting import Blame, all_weights, fault, instead, move, pick_weight
from mutations.job import Job, NoPlace


def _reduce_one_otherwise(job: Job, reduce, *kinds: str) -> Blame:
    name, _, modules = pick_weight(job)

    def run(healthy):
        weight = job.weights[name]
        gradient, weight.grad = weight.grad, None
        healthy()
        weight.grad = gradient
        reduce(gradient)

    instead(job, "reduce", run)
    return Blame([*modules, ""], list(kinds))


@fault(ranks=[2])
def reduction_missing(job):
    return _reduce_one_otherwise(job, lambda gradient: None, "missing collective")


@fault(ranks=[2])
def reduction_into_copy(job):
    def reduce(gradient):
        dist.all_reduce(gradient.clone())
        gradient.div_(job.config.ranks)

    return _reduce_one_otherwise(job, reduce, "missing collective", "communication")


@fault(ranks=[2])
def one_sum_for_mean(job):
    return _reduce_one_otherwise(job, dist.all_reduce, "constant factor", "communication")


@fault(ranks=[2])
def sum_for_mean(job):
    def reduce(_):
        for gradient in job.gradients():
            dist.all_reduce(gradient)

    instead(job, "reduce", reduce)
    return all_weights("constant factor", "communication")


@fault(ranks=[2], dropout=[0.1])
def equal_dropout_seeds(job):
    if "dropout" not in job.survey.callers:
        raise NoPlace
    job.start = lambda: setattr(job, "seed_offset", 0)
    return Blame([job.survey.callers["dropout"]], ["equal seeds"])


@fault(ranks=[2], clip=[True])
def clip_before_reduction(job):
    move(job, "reduce", ahead_of="update")
    return all_weights("clipping", "missing collective")
