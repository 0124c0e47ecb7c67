"""The verdict names the call that did the harm, and says in the field's words what it did."""

import csv
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprobe
from support import toy
from trainprobe.cli.main import main


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 1)
        self.norm, self.middle, self.kept = nn.BatchNorm1d(16), middle, {}

    def forward(self, x):
        return self.head(self.middle(self, self.first(x).tanh()))


def plain(net, x):
    return net.second(x).tanh()


def squared_error(y, target):
    return (y.squeeze(1) - target).square().mean()


def record(folder, middle=plain, after=None, loss=squared_error, autocast=False, outer=False):
    torch.manual_seed(0)
    net = Net(middle)
    net.kept["average"], net.kept["space"] = net.second.weight.detach() + 1, torch.ones(12, 16)
    batches = [(torch.randn(12, 8), torch.randn(12)) for _ in range(3)]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    with trainprobe.record(net, folder), torch.autocast("cpu") if outer else nullcontext():
        for x, target in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                value = loss(net(x).float(), target)
            value.backward()
            optimizer.step()
            if after:
                with torch.no_grad():
                    after(net)
    return folder


def compare(folder, suspect, reference=None):
    runs = record(folder / "a", **(reference or {})), record(folder / "b", **suspect)
    return trainprobe.compare(*runs)


def assert_names(verdict, kind, *words):
    """The line to blame ends in `# here`."""
    assert verdict.culprit, verdict
    assert verdict.culprit.kind == kind, str(verdict)
    assert verdict.culprit.source.endswith("# here"), str(verdict)
    assert all(word in str(verdict) for word in words), str(verdict)
    assert not verdict.further, str(verdict)


def cause_rows(folder):
    main(["compare", str(folder / "a"), str(folder / "b"), "--csv", str(folder / "t.csv")])
    with open(folder / "t.csv", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["result"] == "cause"]
    return {(int(row["step"]), int(row["call"])) for row in rows}


def through_out(net, x):
    hidden = net.second(x)
    torch.sin(hidden.detach(), out=x.data)  # here
    return hidden.tanh()


def through_copy(net, x):
    hidden = net.second(x)
    x.data.copy_(hidden)  # here
    return hidden.tanh()


def through_a_slice(net, x):
    hidden = net.second(x)
    x.data[:, :4] = 0  # here
    return hidden.tanh()


def through_a_view(net, x):
    hidden = net.second(x)
    x.data.view(-1).mul_(2)  # here
    return hidden.tanh()


@pytest.mark.heavy(but={"middle": [through_copy], "autocast": [False]})
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("middle", [through_out, through_copy, through_a_slice, through_a_view])
def test_a_saved_activation_is_overwritten(tmp_path, middle, autocast):
    verdict = compare(tmp_path, {"middle": middle, "autocast": autocast})
    assert_names(verdict, "aliasing", "overwrites", "backward needs")
    assert verdict.culprit.phase == "forward"


@pytest.mark.heavy
def test_an_input_serves_as_scratch_space(tmp_path):
    def residual(overwrites):
        def middle(net, x):
            hidden = net.second(x)
            if overwrites:
                x.data.sigmoid_()  # here
            return hidden + x

        return {"middle": middle}

    assert_names(compare(tmp_path, residual(True), residual(False)), "aliasing", "aten.add")


def two_products(shared):
    def middle(net, x):
        spaces = [net.kept["space"] if shared else torch.ones(12, 16) for _ in range(2)]
        a = torch.sin(x.detach(), out=spaces[0])
        b = torch.cos(x.detach(), out=spaces[1])  # here
        return net.second(x) * a + b

    return middle


@pytest.mark.heavy
def test_two_results_share_a_workspace(tmp_path):
    verdict = compare(tmp_path, {"middle": two_products(True)}, {"middle": two_products(False)})
    assert_names(verdict, "aliasing", "overwrites the result of aten.sin")


def zero_a_row(net):
    net.second.weight[0].zero_()  # here


def assign_columns(net):
    net.second.weight.data[:, :2] = 0.5  # here


@pytest.mark.heavy
@pytest.mark.parametrize("after", [zero_a_row, assign_columns])
def test_a_slice_of_a_weight_is_written_in_the_step_before(tmp_path, after):
    verdict = compare(tmp_path, {"after": after})
    assert_names(verdict, "aliasing", "second.weight")
    assert verdict.culprit.step == 0
    assert (0, verdict.culprit.call) in cause_rows(tmp_path)


def recurrent(net, x):
    hidden = net.second(x + net.kept["space"]).tanh()
    net.kept["space"] = hidden.detach().clone()
    return hidden


@pytest.mark.heavy
def test_a_carried_state_is_overwritten_in_the_step_before(tmp_path):
    def reuse(net):
        net.kept["space"].copy_(net.second.bias)  # here

    verdict = compare(tmp_path, {"middle": recurrent, "after": reuse}, {"middle": recurrent})
    assert_names(verdict, "aliasing")
    assert verdict.culprit.step == 0


@pytest.mark.heavy
def test_autocast_serves_old_weights(tmp_path):
    verdict = compare(tmp_path, {"autocast": True, "outer": True})
    assert (verdict.culprit.kind, verdict.culprit.step) == ("stale value", 1), str(verdict)
    assert "first." in verdict.culprit.reason
    assert "autocast" in verdict.culprit.advice
    assert not verdict.further
    assert "may explain it" not in str(verdict)


@pytest.mark.heavy
def test_a_cache_outlives_its_weight(tmp_path):
    def middle(caches):
        def forward(net, x):
            if not caches or "norms" not in net.kept:
                net.kept["norms"] = net.second.weight.detach().norm(dim=1)
            return (net.second(x) / net.kept["norms"]).tanh()  # here

        return {"middle": forward}

    assert_names(compare(tmp_path, middle(True), middle(False)), "stale value", "second.weight")


@pytest.mark.heavy
def test_a_copy_is_not_renewed_after_the_update(tmp_path):
    def middle(net, x):
        return net.second(x) + x @ net.kept["average"]  # here

    def renew(net):
        net.kept["average"] = net.second.weight + 1

    verdict = compare(tmp_path, {"middle": middle}, {"middle": middle, "after": renew})
    assert_names(verdict, "stale value", "second.weight", "has renewed it")


def in_place(net):
    net.kept["average"].mul_(0.9).add_(net.second.weight, alpha=0.1)  # here


def anew(net):
    net.kept["average"] = 0.9 * net.kept["average"] + 0.1 * net.second.weight  # here


@pytest.mark.heavy
@pytest.mark.parametrize("update", [in_place, anew])
def test_an_average_is_updated_twice(tmp_path, update):
    verdict = compare(
        tmp_path, {"after": lambda net: (update(net), update(net))}, {"after": update}
    )
    assert_names(verdict, "repeated update", "second.weight", "2 times")


def normalised(net, x):
    return net.norm(net.second(x))  # here


def checkpointed(middle, **options):
    return lambda net, x: checkpoint(middle, net, x, **options)  # here


@pytest.mark.heavy
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_updates_running_statistics_again(tmp_path, reentrant):
    suspect = {"middle": checkpointed(normalised, use_reentrant=reentrant)}
    verdict = compare(tmp_path, suspect, {"middle": normalised})
    assert_names(verdict, "repeated update", "norm.", "recomput")


@pytest.mark.heavy
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_other_numbers(tmp_path, reentrant):
    def dropped(net, x):
        return F.dropout(net.second(x), 0.5).tanh()

    middle = checkpointed(dropped, use_reentrant=reentrant, preserve_rng_state=False)
    verdict = compare(tmp_path, {"middle": middle}, {"middle": dropped})
    assert_names(verdict, "random state", "preserve_rng_state")
    assert "--no-dropout" not in str(verdict)


def gated(net, x):
    gate = x.sigmoid()
    return net.second(x) * gate


def detached(net, x):
    gate = x.sigmoid().detach()  # here
    return net.second(x) * gate


def leaves_a_weight_untrained(net, x):
    hidden = net.second(x).detach()  # here
    return hidden * x.sigmoid()


@pytest.mark.heavy
@pytest.mark.parametrize("in_both", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("middle", [detached, leaves_a_weight_untrained])
def test_a_detach_under_checkpointing(tmp_path, middle, reentrant, in_both):
    reference = checkpointed(gated, use_reentrant=reentrant) if in_both else gated
    suspect = checkpointed(middle, use_reentrant=reentrant)
    assert_names(compare(tmp_path, {"middle": suspect}, {"middle": reference}), "requires_grad")


def by_hand(y, target):
    return (y - target).square().mean()  # here


def by_function(y, target):
    return F.mse_loss(y, target)  # here


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("reference", [squared_error, lambda y, t: F.mse_loss(y[:, 0], t)])
@pytest.mark.parametrize("loss", [by_hand, by_function])
def test_a_column_meets_a_row(tmp_path, loss, reference):
    verdict = compare(tmp_path, {"loss": loss}, {"loss": reference})
    assert_names(verdict, "broadcast", "[12, 1] and [12]", "[12, 12]")


@pytest.mark.heavy
def test_a_penalty_is_computed_and_left_out(tmp_path):
    def loss(adds):
        def total(y, target):
            penalty = y.abs().mean()  # here
            return squared_error(y, target) + (penalty if adds else penalty.item())

        return {"loss": total}

    assert_names(compare(tmp_path, loss(False), loss(True)), "requires_grad")


@pytest.mark.heavy
def test_the_table_has_the_culprit_of_a_late_start(tmp_path):
    for name, factor in ("a", 1.0), ("b", 1.5):
        torch.manual_seed(0)
        net = Net(plain)
        net.second.weight.data *= factor
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-5)
        with trainprobe.record(net, tmp_path / name, steps=3):
            for _ in range(4):
                net(torch.randn(12, 8)).square().mean().backward()
                optimizer.step()
    culprit = trainprobe.compare(tmp_path / "a", tmp_path / "b").culprit
    assert (culprit.step, culprit.call) in cause_rows(tmp_path)


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_a_frozen_weight_is_shown_where_it_is_used(tmp_path, depth):
    def freeze(model):
        model.blocks[1].up.weight.requires_grad_(False)

    verdict = toy.compare(tmp_path, {"change": freeze}, steps=1, depth=depth)
    toy.assert_blames(verdict, "blocks.1.up", "parameter", "requires_grad")
    assert "self.up(" in verdict.culprit.source and not verdict.further


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_write_into_stored_data_is_named(tmp_path, is_stored):
    def loader(clones, shift=0.0):
        stored = torch.randn(24, 8, generator=torch.Generator().manual_seed(0))

        def load(step, _):
            x = (stored + shift * step) if clones else stored
            x[step] = 0
            return x

        return load

    suspect = loader(False) if is_stored else loader(True, 0.5)
    verdict = toy.compare(tmp_path, {"data": suspect}, {"data": loader(True)})
    assert verdict.culprit.kind == "input data"
    assert ("stored data may need a clone()" in str(verdict)) == is_stored, verdict
