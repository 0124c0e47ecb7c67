"""TrainerMon and TrainerMonitorV2."""

import json
import math
import os

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.dumping import SAMPLES, Net, batch, needs_samples
from support.monitored import (
    EVERYTHING,
    assert_same_rows,
    monitored,
    rows,
    trainer,
    verdict,
    watching,
    written,
)
from trainprobe.compat import TrainerMon, TrainerMonitorV2
from trainprobe.compat.monitor import anomaly_processor
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning

pytestmark = pytest.mark.filterwarnings("error::trainprobe.schema.errors.TrainprobeWarning")


def names(folder, kind, step=0):
    return [row["name"] for row in rows(folder, f"*/{kind}_{step}-*")]


def test_the_training_and_its_random_state_stay_bit_identical(tmp_path):
    def outcome(is_watched):
        model, optimizer, train = trainer(nn.Sequential(Net(), nn.Dropout()))
        with watching(tmp_path, model, optimizer, **EVERYTHING, mg_direction=True) as monitor:
            if not is_watched:
                train()
                monitor.stop()
            train(2 + is_watched)
        return [torch.get_rng_state(), *model.parameters()]

    model, _, train = trainer(nn.Sequential(Net(), nn.Dropout()))
    train(3)
    plain = [torch.get_rng_state(), *model.parameters()]
    for is_watched in True, False:
        assert all(map(torch.equal, outcome(is_watched), plain))
    assert verdict(tmp_path)["status"] == "healthy"


def test_an_input_gradient_is_the_share_of_its_module_also_in_place(tmp_path):
    found = rows(monitored(tmp_path, 1, xy_distribution=True), "*/actv_grad_*")
    model, seen = Net(), {}
    model.block.act.inplace = False
    for name, module in list(model.named_modules())[2:]:
        module.register_full_backward_hook(lambda _, into, out, n=name: seen.update({n: into[0]}))
    model(batch()).square().mean().backward()
    norms = {row["name"]: float(row["norm"]) for row in found}
    for name, gradient in seen.items():
        assert norms[f"{name}.input"] == pytest.approx(gradient.norm().item(), abs=2e-6)
    assert math.isnan(norms["first.input"])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_call_counts_once(tmp_path, is_reentrant):
    model, optimizer, train = trainer()
    forward = model.block.forward
    model.block.forward = lambda x: checkpoint(forward, x, use_reentrant=is_reentrant)
    with watching(tmp_path, model, optimizer, xy_distribution=True, targets={"block.fc": {}}):
        train()
    for kind in "actv", "actv_grad":
        assert names(tmp_path, kind) == ["block.fc.input", "block.fc.output"]


def test_schedule_targets_and_micro_batches(tmp_path):
    monitored(
        *(tmp_path, 9, 2),
        **{"wg_distribution": True, "monitor_mbs_grad": True, "targets": {"0:module.last": {}}},
        **{"start_step": 1, "step_interval": 2, "collect_times": 3, "step_count_per_record": 2},
    )
    assert sorted(p.name for p in tmp_path.glob("*/grad_r*")) == [
        *("grad_reduced_1-3.csv", "grad_reduced_5-7.csv")
    ]
    assert [row["step"] for row in rows(tmp_path, "*/grad_r*")] == list("113355")
    sums = [r for r in rows(tmp_path, "*/grad_u*5-7*") if r["name"] == "last.weight"]
    assert [row["micro_step"] for row in sums] == ["0", "1"]
    assert sums[1]["norm"] == rows(tmp_path, "*/grad_r*5-7*")[0]["norm"]


def test_stages_of_a_list_of_models_and_names_in_capitals(tmp_path):
    parts = [nn.ModuleDict({"Fc": nn.Linear(2, 2)}) for _ in range(2)]
    optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), 0.1)
    with watching(tmp_path, parts, optimizer, wg_distribution=True, targets={"1:Fc.bias": {}}):
        parts[1].Fc(parts[0].Fc(torch.ones(2))).sum().backward()
        optimizer.step()
    assert [(r["vpp_stage"], r["name"]) for r in rows(tmp_path, "*/grad_r*")] == [("1", "Fc.bias")]


def test_attention_spectrum_agreement_stacks_and_structure(tmp_path):
    class Core(nn.Module):
        def forward(self, query, key):
            return query + key

    model = nn.ModuleDict({"fc": nn.Linear(4, 4), "core": Core()})
    optimizer, weight = torch.optim.Adam(model.parameters(), 0), model.fc.weight.detach()
    features = {"attention_hook": ["0:core"], "linear_hook": []}
    flags = dict.fromkeys(
        ("recording_l2_features", "mg_direction", "stack_info", "print_struct"), True
    )
    with watching(tmp_path, model, optimizer, l2_targets=features, **flags):
        for _ in range(2):
            model.core(*[model.fc(torch.ones(3, 2, 1, 4))] * 2).sum().backward()
            optimizer.step()
    (attention,), (linear,) = rows(tmp_path, "*/attention_hook*"), rows(tmp_path, "*/linear_hook*")
    assert float(attention["entropy"]) == pytest.approx(math.log(6) / 3, abs=1e-5)
    largest = torch.linalg.matrix_norm(weight, 2).item()
    assert float(linear["sr"]) == pytest.approx(weight.norm().item() / largest, rel=1e-3)
    assert [row["norm"] for row in rows(tmp_path, "*/other*")] == ["1.0", "1.0"]
    assert __file__ in rows(tmp_path, "*/stack_info.csv")[0]["stack_info"]
    structure = json.loads((tmp_path / "module_struct/rank0/module_struct.json").read_text())
    assert structure["0:fc"]["output"] == "size=(3, 2, 1, 4), dtype=torch.float32"


def test_api_format_and_the_legacy_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer, train = trainer()
    monitor = TrainerMon(written(tmp_path / "c.json", {"format": "api", "wg_distribution": True}))
    monitor.set_wrapped_optimizer(optimizer)
    monitor.monitor_gnorm_with_ad(model)
    train()
    assert monitor.generate_xy_metrics() == ({}, {})
    assert monitor.generate_wgrad_metrics()[0]["0:last.bias/rank0/post_grad"]["norm"] > 0
    monitor.reload_xy(True)
    train()
    monitor.stop()
    assert "0:last.output:0/rank0/actv_grad" in monitor.generate_xy_metrics()[1]
    assert os.listdir() == ["c.json"]


def test_tensorboard_gets_curves_and_histograms(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monitored(tmp_path, format="tensorboard", wg_distribution=True, ur_distribution=True)
    tags = events.EventAccumulator(str(next(tmp_path.glob("*rank0*")))).Reload().Tags()
    assert "0:last.bias/rank0/post_grad_norm" in tags["scalars"]
    assert "0:last.bias/rank0/adam_ratio" in tags["histograms"]


def test_dynamic_on_starts_a_collection_and_is_switched_off_after_it(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNAMIC_MONITOR", "True")
    model, optimizer, train = trainer()
    path, config = tmp_path / "config.json", {"wg_distribution": True, "collect_times": 2}
    with watching(tmp_path, model, optimizer, dynamic_on=False):
        path.write_text("{")
        with pytest.warns(TrainprobeWarning, match="goes on as it was"):
            train()
        written(path, config | {"dynamic_on": True})
        train(5)
    assert {row["step"] for row in rows(tmp_path, "*/grad_r*")} == {"2", "3"}
    assert json.loads(path.read_text()) == config | {"dynamic_on": False}


def test_append_output_goes_on_in_the_same_folder(tmp_path):
    (folder,) = monitored(tmp_path, wg_distribution=True).glob("*rank0*")
    model, optimizer, train = trainer()
    stamps = [folder.name.partition("-rank")[0]] * 2
    with watching(tmp_path, model, optimizer, 2, wg_distribution=True, append_output=stamps):
        train()
    assert verdict(folder)["steps"] == 3


def test_a_nan_is_an_anomaly_and_an_absent_gradient_is_none(tmp_path, capsys):
    model, optimizer, train = trainer()
    alert = {"rules": [{"rule_name": "AnomalyNan"}], "dump": True}
    with watching(tmp_path, model, optimizer, **EVERYTHING, alert=alert):
        train()
        train(2, before_update=lambda: model.last.bias.grad[:1].fill_(math.nan))
    assert anomaly_processor.main(["-d", str(tmp_path), "-k", "50", "-s", "[0, 1]"]) == 0
    events = json.loads((tmp_path / "anomaly_detected/anomaly_analyse.json").read_text())
    assert [each["tag_name"] for each in events.values()] == [
        *("0:last.bias/rank0/param_updated", "0:last.bias/rank0/post_grad")
    ]
    assert rows(tmp_path, "*/grad_reduced_1-*")[-1]["nans"] == "1"
    assert verdict(tmp_path)["culprit"]["op"] == "gradient"
    assert anomaly_processor.main(["-d", str(tmp_path / "nothing")]) == 2


def test_overflows_under_a_gradient_scaler_raise_no_alarm(tmp_path):
    model, optimizer, _ = trainer()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with watching(tmp_path, model, optimizer, **EVERYTHING):
        for _ in range(12):
            scaler.scale(model(batch()).square().sum() * 4).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert not names(tmp_path, "grad_reduced", 0) and names(tmp_path, "grad_reduced", 11)
    assert verdict(tmp_path)["status"] == "healthy"


def test_a_folder_that_breaks_ends_the_monitor_and_not_the_training(tmp_path):
    model, optimizer, train = trainer()
    with watching(tmp_path, model, optimizer, **EVERYTHING):
        next(tmp_path.glob("*rank0*")).rmdir()
        with pytest.warns(TrainprobeWarning, match="stopped at step 0"):
            train(2)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"wg_distrbution": True}, "nearest known key is 'wg_distribution'"),
        ({"ops": ["nrom"]}, "nearest known key is 'norm'"),
        ({"targets": {"lats": {}}}, "'lats' matches nothing"),
        ({"ur_distribution": True}, "need the format tensorboard"),
    ],
)
def test_what_has_no_effect_is_warned_of(tmp_path, config, words):
    with pytest.warns(TrainprobeWarning, match=words):
        monitored(tmp_path, 1, param_distribution=True, **config)


@pytest.mark.parametrize(
    "config",
    [
        *({"format": "xlsx"}, {"step_interval": 0}, {"sa_order": "h,d"}, {"append_output": ["x"]}),
        {"alert": {"rules": [{"rule_name": "AnomalyTurbulence"}]}},
        {"forward_only": True, "backward_only": True},
    ],
)
def test_bad_values_are_refused_by_name(tmp_path, config):
    with pytest.raises(TrainprobeError, match=f"c.json: {next(iter(config))}"):
        TrainerMon(written(tmp_path / "c.json", config))


def run_v2(folder, steps=2, **config):
    monitors = {name: {"enabled": True} for name in ("module", "weight_grad", "optimizer", "param")}
    config = {"output_dir": str(folder), "monitors": monitors, **config}
    monitor = TrainerMonitorV2(written(folder / "c.json", config), fr="pytorch")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    monitor.start(model, optimizer)
    for _ in range(steps):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        monitor.step()
        optimizer.zero_grad()
    monitor.stop()


@needs_samples
@pytest.mark.parametrize("is_patched", [True, False])
def test_v2_gives_the_rows_of_the_sample(tmp_path, is_patched):
    for _ in range(2):  # the second job replaces the first one's files
        run_v2(tmp_path, step_count_per_record=2, patch_optimizer_step=is_patched)
    sample = SAMPLES / "26.2.0" / "monitor_v2"
    for path in sample.glob("*/*.csv"):
        assert_same_rows(*(rows(each, f"rank_0/{path.name}") for each in (tmp_path, sample)))


def test_v2_keeps_to_its_steps_and_knows_the_frameworks(tmp_path):
    run_v2(tmp_path, 5, start_step=1, stop_step=3)
    assert {row["step"] for row in rows(tmp_path, "*/param*")} == {"1", "2"}
    with pytest.raises(TrainprobeError, match="mindspore"):
        TrainerMonitorV2(tmp_path / "c.json", "jax")
    with pytest.raises(TrainprobeError, match="Call set_monitor"):
        TrainerMon(written(tmp_path / "c.json", EVERYTHING)).reload_xy()
