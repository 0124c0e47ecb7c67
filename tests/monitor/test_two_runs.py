"""Two monitored trainings: which pairs agree, which diverge, and which cannot be told."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import trainprobe
from support.long_runs import cause, loss_of, monitored, network, train, trend
from trainprobe.formats.histories import open_history
from trainprobe.report.trend import lines, of_runs
from trainprobe.schema.history import PERSISTENT

WHEN = 12


def run(folder, fault=None, steps=24, in_bf16=False, afterwards=None, **options):
    """`fault` runs before each update from step WHEN on."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with trainprobe.monitor(model, optimizer, folder, alerts=False, **options):
        for step in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=in_bf16):
                loss = loss_of(model, step)
            loss.backward()
            if fault and step >= WHEN:
                fault(model, optimizer.param_groups[0])
            optimizer.step()
        if afterwards:
            afterwards(model)
    return folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run(tmp_path_factory.mktemp("reference"))


def setting(**changed):
    return lambda model, group: group.update(changed)


def clip(model, group):
    for parameter in model.parameters():
        parameter.grad.mul_(0.99)


def decay(model, group):
    model[3].weight.data.mul_(1 - 1e-4)


@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("lr", setting(lr=1.01e-3)),
        ("weight_decay", setting(weight_decay=0.011)),
        ("beta2", setting(betas=(0.9, 0.9991))),
    ],
)
def test_a_changed_setting_is_named(name, fault, in_bf16, reference, tmp_path):
    culprit = trend(reference, run(tmp_path, fault, in_bf16=in_bf16))["culprit"]
    assert (culprit["step"], culprit["op"]) == (WHEN, "setting")
    assert culprit["reason"].startswith(f"{name} is")


@pytest.mark.parametrize(
    ("fault", "step", "kind"),
    [
        (clip, WHEN, "gradient"),
        (decay, WHEN, "weight"),
        (setting(maximize=True), WHEN, "setting"),
        (lambda model, group: setattr(model[1], "momentum", 0.11), WHEN + 1, "buffer"),
    ],
)
def test_a_small_change_after_equal_steps_diverges(fault, step, kind, reference, tmp_path):
    data = trend(reference, run(tmp_path, fault))
    assert (data["status"], data["culprit"]["step"], data["culprit"]["op"]) == (
        *("diverged", step, kind),
    )


def test_a_difference_between_rounding_and_a_fault_is_no_pass(reference, tmp_path):
    data = trend(reference, run(tmp_path, lambda model, group: model[3].weight.grad.mul_(1.0002)))
    assert (data["status"], data["not_compared_from"]) == ("inconclusive", WHEN)


def test_another_kernel_after_equal_steps_is_rounding(reference, tmp_path):
    assert trend(reference, run(tmp_path, setting(fused=True)))["status"] == "rounding"


def test_weights_that_are_changed_after_the_last_update(reference, tmp_path):
    data = trend(reference, run(tmp_path, afterwards=lambda m: m[3].weight.data.clamp_(-0.2, 0.2)))
    assert cause(data) == ("parting", 23, "3")
    assert "when the monitors close" in data["culprit"]["reason"]


def test_a_constant_buffer_that_differs_and_is_not_used_is_no_divergence(tmp_path):
    for name, fill in ("a", 1.0), ("b", 5.0):
        (model := network()).register_buffer("workspace", torch.full((4,), fill))
        monitored(tmp_path / name, model=model)
    assert trend(tmp_path / "a", tmp_path / "b")["status"] == "rounding"


def test_a_lasting_fault_shows_through_bf16(reference, tmp_path):
    assert trend(reference, run(tmp_path / "healthy", in_bf16=True))["status"] == "rounding"
    faulty = run(tmp_path / "faulty", lambda m, group: m[3].weight.grad.mul_(1.3), in_bf16=True)
    assert cause(trend(reference, faulty)) == ("parting", WHEN, "3")


@pytest.mark.parametrize("every", [7, 10, 100])
def test_runs_that_measure_at_other_intervals_agree(every, reference, tmp_path):
    run(tmp_path, every=every)
    assert trend(reference, tmp_path)["status"] == trend(tmp_path, reference)["status"]
    assert trend(reference, tmp_path)["status"] == "identical"


def test_a_spike_that_only_one_run_measured_is_no_divergence(tmp_path):
    def spiking():
        turns = iter(range(100))
        return lambda model, group: next(turns) == 1 and model[3].weight.grad.mul_(100)

    data = trend(run(tmp_path / "a", spiking(), every=10), run(tmp_path / "b", spiking()))
    assert (data["status"], data["incident_count"]) == ("identical", 1)


def test_a_fault_after_the_last_measured_step_is_no_pass(reference, tmp_path):
    assert trend(reference, run(tmp_path, setting(lr=2e-3), every=100))["status"] != "rounding"


class WithoutSketches:
    """A rank as other monitors keep it: statistics of weights, and no look at the close."""

    def __init__(self, own):
        self._own, self.series, self.steps = own, own.series, own.steps
        self.problems, self.closing = [], None

    def block(self, first, last, with_vectors=False):
        block = self._own.block(first, last, True)
        kinds = np.array([each.key.kind for each in self.series])
        block.vectors[:, np.isin(kinds, PERSISTENT)] = bytes(block.vectors.itemsize)
        is_lacking = np.isin(kinds, ["buffer", "optimizer_state", "setting"])
        block.rows[:, is_lacking] = np.zeros((), block.rows.dtype)
        return block


def test_a_history_without_sketches_of_weights_is_compared_by_their_statistics(reference, tmp_path):
    plain = open_history(reference)
    plain.ranks[0] = WithoutSketches(plain.ranks[0])
    twin = of_runs([plain, open_history(reference)])
    assert list(lines(twin))[:2] == [
        "IDENTICAL  the runs agree in gradients and weights",
        "  Looked at steps 0 to 23, and at nothing else or later.",
    ]
    faster = of_runs([plain, open_history(run(tmp_path, setting(lr=1.05e-3)))])
    assert (faster["status"], faster["culprit"]["step"]) == ("diverged", WHEN)


def test_a_run_that_stopped_early_is_inconclusive_whatever_the_other_met_later(tmp_path):
    short = run(tmp_path / "short", steps=8)
    spoilt = run(tmp_path / "long", lambda model, group: model[3].weight.grad.fill_(math.nan))
    for data in trend(short, spoilt), trend(spoilt, short):
        assert data["status"] == "inconclusive"
        assert "after step 7" in data["gaps"][0]
    assert trend(spoilt, spoilt)["status"] == "inconclusive"


def optimised(folder, make, schedule=lambda optimizer: None):
    optimizer = make(model := network())
    with trainprobe.monitor(model, optimizer, folder):
        train(model, optimizer, 6)
        schedule(optimizer)
    return folder


def decays_matrices(model):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (decays_matrices, "weight_decay is 0 here"),
        (lambda model: torch.optim.Adam(model.parameters()), "weight_decay is 0 here"),
        (lambda model: torch.optim.Adam(model.parameters(), weight_decay=0.01), "decoupled"),
        (lambda model: torch.optim.AdamW(model.parameters(), amsgrad=True), "amsgrad"),
    ],
)
def test_settings_of_other_groups_and_classes(make, words, tmp_path):
    usual = optimised(tmp_path / "a", lambda model: torch.optim.AdamW(model.parameters()))
    assert words in trend(usual, optimised(tmp_path / "b", make))["culprit"]["reason"]


def test_settings_that_change_no_update(tmp_path):
    def schedule(optimizer):
        optimizer.param_groups[0]["lr"] /= 2

    plain = optimised(tmp_path / "a", lambda model: torch.optim.Adam(model.parameters()))
    other = optimised(
        tmp_path / "b", lambda m: torch.optim.AdamW(m.parameters(), weight_decay=0), schedule
    )
    assert trend(plain, other)["status"] == "identical"


TABLE, LOWEST = torch.linspace(0.1, 1, 16), torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("theirs", "ours", "status"),
    [
        (TABLE, TABLE**1.1, "inconclusive"),
        (torch.arange(16), torch.arange(16).roll(1), "inconclusive"),
        (torch.full((4, 4), LOWEST).triu(1), torch.full((4, 4), LOWEST).triu(2), "inconclusive"),
        (TABLE, TABLE.bfloat16(), "rounding"),
        (torch.full((4, 4), LOWEST).triu(1), torch.full((4, 4), -65504.0).triu(1), "rounding"),
    ],
)
def test_constant_buffers(theirs, ours, status, tmp_path):
    def round_otherwise(step, model):
        model[0].weight.grad.mul_(1 + 2**-22)

    for name, table, fault in ("a", theirs, lambda *_: None), ("b", ours, round_otherwise):
        (model := network()).register_buffer("table", table)
        monitored(tmp_path / name, fault=fault, model=model)
    assert trend(tmp_path / "a", tmp_path / "b")["status"] == status
