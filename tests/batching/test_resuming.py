"""A run that goes on from a checkpoint, and one that follows another in lockstep."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from support.decoder import Decoder, texts, whole


class Training:
    def __init__(self, optimizer=torch.optim.AdamW):
        torch.manual_seed(0)
        layers = nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 3)
        self.model = nn.Sequential(*layers)
        self.optimizer = optimizer(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: step + 1)
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)

    def run(self, steps):
        for step in steps:
            x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
            self.scaler.scale(self.model(x).square().mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
            self.optimizer.zero_grad()


def resume(tmp_path, lost="", optimizer=torch.optim.AdamW, first_step=0, **options):
    whole, resumed = Training(optimizer), Training(optimizer)
    with trainprobe.record(whole.model, tmp_path / "whole", **options):
        whole.run(range(3))
        states = copy.deepcopy({name: part.state_dict() for name, part in vars(whole).items()})
        generator = torch.get_rng_state()
        whole.run(range(3, 5))
    if lost == "buffer":
        states["model"]["1.running_mean"].zero_()
    for name in states.keys() - {lost}:
        getattr(resumed, name).load_state_dict(states[name])
    resumed.optimizer.param_groups[0]["lr"] = states["optimizer"]["param_groups"][0]["lr"]
    if lost != "generator":
        torch.set_rng_state(generator)
    with trainprobe.record(resumed.model, tmp_path / "resumed", first_step=first_step):
        resumed.run(range(2) if lost == "data" else range(3, 5))
    return trainprobe.compare(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("keywords", "how"),
    [
        ({}, "the optimizer's count"),
        ({"steps": "3-"}, "the optimizer's count"),
        ({"optimizer": torch.optim.SGD}, "its weights"),
        ({"first_step": 3}, "its first step's number"),
    ],
)
def test_an_exact_resumption_is_identical(tmp_path, keywords, how):
    verdict = resume(tmp_path, **keywords)
    assert verdict.status == "identical" and f"at step 3 of the reference, by {how}" in str(verdict)
    assert trainprobe.compare(tmp_path / "resumed", tmp_path / "whole").status == "identical"


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize(
    ("lost", "kind", "named"),
    [
        ("optimizer", "lost state", "the optimizer's state"),
        ("schedule", "setting", "the schedule"),
        ("scaler", "lost state", "the gradient scaler"),
        ("generator", "random state", "the random state"),
        ("data", "input data", "the position in the data"),
        ("buffer", "weights", "the weights"),
    ],
)
def test_what_was_not_restored_is_named(tmp_path, lost, kind, named, first_step):
    culprit = resume(tmp_path, lost, first_step=first_step).culprit
    lines = [each for each in culprit.details if each.startswith("not restored")]
    assert culprit.kind == kind and len(lines) == 1 and named in lines[0]


def test_other_weights_are_no_resumption(tmp_path):
    for name, shift in ("reference", 0.0), ("suspect", 0.1):
        training = Training()
        training.model[0].weight.data += shift
        with trainprobe.record(training.model, tmp_path / name):
            training.run(range(4))
    verdict = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")
    assert verdict.culprit.kind == "weights" and "resumes" not in str(verdict)


def test_steps_count_from_the_first_step(tmp_path):
    with pytest.raises(trainprobe.TrainprobeError, match="first_step=5"):
        trainprobe.record(None, tmp_path, first_step=5, steps="0-2")


def reinforce(folder, is_low=False, change=None, seed=0, recomputes=False, **options):
    """Returns the last samples and the weights."""
    model = Decoder(has_experts=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(seed)
    with trainprobe.record(model, folder, **options):
        for step in range(4):
            if change and step == 3:
                change(model)
            with torch.autocast("cpu", enabled=is_low):
                batch = texts((24,) * 4, step)
                logits = (
                    checkpoint(whole, model, batch, use_reentrant=False)
                    if recomputes
                    else whole(model, batch)
                )
            chances = logits.float().flatten(0, 1).log_softmax(-1)
            samples = torch.multinomial(chances.detach().exp(), 1)
            (chances.gather(1, samples) * (samples % 3 - 0.7)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return samples, model.head.weight


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize("recomputes", [False, True])
def test_in_lockstep_a_late_fault_is_placed_in_two_runs(tmp_path, steps, recomputes):
    leader = tmp_path / "leader"
    samples, _ = reinforce(leader, save_lockstep=1, steps=steps)
    options = {"lockstep": leader, "steps": steps, "recomputes": recomputes}
    assert torch.equal(reinforce(tmp_path / "healthy", True, None, 1, **options)[0], samples)
    verdict = trainprobe.compare(leader, tmp_path / "healthy")
    assert verdict.passed and "(lockstep)" in str(verdict)
    reinforce(
        tmp_path / "faulty", True, lambda m: setattr(m.blocks[0].norm, "eps", 0.1), 1, **options
    )
    culprit = trainprobe.compare(leader, tmp_path / "faulty").culprit
    assert (culprit.step, culprit.module) == (3, "blocks.0.norm")


def test_without_lockstep_the_same_pair_does_not_pass_and_the_leader_trains_as_ever(tmp_path):
    plain, leading = reinforce(tmp_path / "plain"), reinforce(tmp_path / "leader", save_lockstep=2)
    assert all(map(torch.equal, plain, leading))
    reinforce(tmp_path / "alone", True, None, 1)
    assert not trainprobe.compare(tmp_path / "plain", tmp_path / "alone").passed
    with pytest.raises(trainprobe.TrainprobeError, match="save_lockstep=1"):
        reinforce(tmp_path / "follower", lockstep=tmp_path / "plain")


def averaged(folder, saved=None, lost="", scale=1.0, evaluates=False):
    """Returns what there is to save after six of nine steps."""
    torch.manual_seed(0)
    data, model = torch.randn(9, 8, 6), nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 3))
    rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    parts = {
        "model": model,
        "optimizer": (optimizer := torch.optim.AdamW(model.parameters(), 0.01, fused=True)),
        "average": (average := torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule)),
        "scaler": (scaler := torch.amp.GradScaler("cpu", scale)),
    }
    for name in parts.keys() - {lost} if saved else ():
        parts[name].load_state_dict(saved[name])
    with trainprobe.record(model, folder):
        for step in range(6 if saved else 0, 9):
            with torch.autocast("cpu", torch.half):
                loss = model(data[step]).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            average.update_parameters(model)
            if step == 5:
                saved = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
            if evaluates and step % 3 == 2:
                with torch.no_grad():
                    model(data[0])
    return saved


@pytest.mark.parametrize(
    ("both", "lost", "named"),
    [
        ({"evaluates": True}, "", ""),
        ({"scale": 2.0**26}, "", ""),  # it still skips every step
        ({}, "average", "the average of the weights"),
        ({"scale": 2.0**20}, "scaler", "the gradient scaler"),
    ],
)
def test_averages_evaluations_and_skipped_steps(tmp_path, both, lost, named):
    averaged(tmp_path / "resumed", averaged(tmp_path / "whole", **both), lost, **both)
    verdict = trainprobe.compare(tmp_path / "whole", tmp_path / "resumed")
    if lost:
        assert verdict.culprit.kind == "lost state" and f"not restored: {named}" in str(verdict)
    else:
        assert verdict.status == "identical", verdict
