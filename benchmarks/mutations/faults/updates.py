"""Faults in the optimizer, its schedule, loss scaling and clipping."""

import torch

from mutations.faults.planting import (
    LATER,
    Blame,
    all_weights,
    before,
    fault,
    instead,
    move,
    pick_weight,
)
from mutations.job import Job
from mutations.rewrites.optimizers import ADAMS
from mutations.stages import LOSS_SCALE

OWN_ADAM = {"optimizer": ["adamw"], "rewrite": list(ADAMS)}
SCALED = {"precision": ["autocast-fp16"]}


def _set(job: Job, **settings) -> None:
    job.start = lambda: job.optimizer.param_groups[0].update(settings)


@fault(schedule=[False])
def optimizer_setting(job):
    _set(job, **job.chance.choice([{"lr": 1.5e-3}, {"weight_decay": 0.1}]))
    return all_weights("setting")


@fault(optimizer=["adamw"])
def swapped_betas(job):
    _set(job, betas=(0.999, 0.9))
    return all_weights("setting", "update rule")


@fault(schedule=[True])
def schedule_off_by_one(job):
    job.start = lambda: setattr(job, "schedule_offset", job.chance.choice([-1, 1]))
    return all_weights("setting")


@fault(**OWN_ADAM)
def no_bias_correction(job):
    job.start = lambda: setattr(job.optimizer, "corrects_bias", False)
    return all_weights("update rule")


@fault(LATER, optimizer=["adamw"])
def stuck_bias_correction(job):
    def rewind():
        for state in job.optimizer.state.values():
            state["step"] *= 0

    before(job, "update", rewind)
    return all_weights("update rule", "lost state")


@fault(**OWN_ADAM)
def eps_inside_root(job):
    job.start = lambda: setattr(job.optimizer, "eps_in_root", True)
    return all_weights("update rule")


@fault(optimizer=["adamw"])
def coupled_decay(job):
    if job.own_optimizer:
        job.start = lambda: setattr(job.optimizer, "decouples_decay", False)
        return all_weights("update rule")
    _set(job, decoupled_weight_decay=False)
    return all_weights("update rule", "setting")


@fault()
def skipped_update(job):
    instead(job, "update", lambda _: job.scaler.update(LOSS_SCALE), once=True)
    return all_weights("lost updates", "other code")


@fault()
def weight_left_out(job):
    name, _, modules = pick_weight(job)
    before(job, "update", lambda: setattr(job.weights[name], "grad", None))
    return Blame([*modules, ""], ["lost updates", "requires_grad"])


@fault()
def update_twice(job):
    instead(job, "update", lambda healthy: (healthy(), job.optimizer.step()))
    return all_weights("repeated update")


@fault(precision=["bf16", "fp16"], masters=[True])
def masters_rounded(job):
    def copy_back():
        for name, weight in job.model.named_parameters():
            job.weights[name].copy_(weight)

    before(job, "average", copy_back)
    return all_weights("lost updates", "lower precision")


@fault(clip=[True], **SCALED)
def clip_before_unscale(job):
    move(job, "clip", ahead_of="unscale")
    return all_weights("loss scaling", "clipping")


@fault(**SCALED)
def unscale_twice(job):
    before(job, "clip", lambda: torch._foreach_div_(job.gradients(), LOSS_SCALE))
    return all_weights("loss scaling")


@fault(clip=[False], **SCALED)
def never_unscaled(job):
    instead(job, "update", lambda _: job.optimizer.step())
    return all_weights("loss scaling")


@fault(clip=[True])
def clip_after_update(job):
    move(job, "clip", ahead_of="scatter")
    return all_weights("clipping")
