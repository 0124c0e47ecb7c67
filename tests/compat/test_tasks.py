import csv
import os
import random
import warnings

import pytest
import torch
from torch import nn

import trainprobe
from support.dumping import Net, batch, debugging, dump, entries, saved
from support.runs import find, steps_of
from trainprobe import TrainprobeError, TrainprobeWarning
from trainprobe.compat import random_save, seed_all
from trainprobe.compat.dumping import debugger as debugger_module
from trainprobe.compat.pytorch import seeding
from trainprobe.schema.records import Phase


@torch.library.custom_op("tasktest::coarse", mutates_args=())
def coarse(x: torch.Tensor) -> torch.Tensor:
    """A kernel that loses precision in every type but float64."""
    return x.exp() if x.dtype == torch.float64 else x.bfloat16().exp().to(x.dtype)


def rows(folder, pattern):
    (path,) = folder.glob(f"step0/*/{pattern}")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_overflow_check_keeps_the_first_entry_with_its_tensors_and_the_training_goes_on(tmp_path):
    x = batch()
    with debugging(tmp_path, "overflow_check", "L1") as debugger:
        debugger.start()
        with pytest.warns(TrainprobeWarning, match="Tensor.log_.0.forward holds NaN"):
            (x * 1).log_().sum()
        debugger.stop()
    ((name, entry),) = entries(tmp_path).items()
    assert name == "Tensor.log_.0.forward"
    assert torch.equal(saved(tmp_path, entry["input_args"][0]), x)
    assert trainprobe.find_nonfinite(tmp_path).status == "nonfinite"


def test_bench_path_saves_tensors_where_checksums_first_differ(tmp_path):
    dump(tmp_path / "bench", summary_mode="md5")
    faulty = Net()
    faulty.block.norm.eps = 0.1
    dump(tmp_path / "new", "tensor", model=faulty, bench_path=str(tmp_path / "bench"))
    names = [path.name for path in (tmp_path / "new").rglob("*.pt")]
    assert names == ["Functional.layer_norm.0.forward.output.0.pt"]
    dump(tmp_path / "plain")
    with pytest.raises(TrainprobeError, match="has no checksums"):
        dump(tmp_path / "again", "tensor", bench_path=str(tmp_path / "plain"))


def test_load_gives_a_module_the_dumped_inputs(tmp_path):
    reference, name = dump(tmp_path / "a", "tensor", "L0"), "Module.block.Block.forward.0"
    load = {"path": str(tmp_path / "a"), "modules": [name], "dump_after_load": True}
    model = Net()
    found = dump(tmp_path / "b", "tensor", "L0", top={"load": load}, model=model, x=-batch())
    assert found[name] == reference[name]
    assert found["Module.first.Linear.forward.0"] != reference["Module.first.Linear.forward.0"]
    assert model.first.weight.grad.any()
    with pytest.raises(TrainprobeError, match="has the shape"):
        dump(tmp_path / "c", top={"load": {**load, "dump_after_load": False}}, x=torch.ones(1, 4))
    assert not list((tmp_path / "c").glob("step*"))


def test_level_l2_records_the_operators_of_the_listed_api(tmp_path):
    dump(tmp_path / "a", "tensor", "L2", steps=2, list=["Functional.linear.1.forward"])
    for step in steps_of(tmp_path / "a"):
        (index,) = find(step, "aten.addmm")
        assert step.module_path(index) == "block.fc"
        assert step.tensor(step.calls[index].outputs[0]).shape == (6, 8)
        assert len(find(step, "aten.mm", phase=Phase.BACKWARD)) == 2
    faulty = Net()
    faulty.block.norm.eps = 0.1
    dump(tmp_path / "b", level="L2")
    dump(tmp_path / "c", level="L2", model=faulty)
    assert trainprobe.compare(tmp_path / "b", tmp_path / "c").culprit.op == "aten.native_layer_norm"


def test_exception_dump_keeps_the_failing_operator(tmp_path):
    with debugging(tmp_path, "exception_dump", "L2") as debugger:
        debugger.start(model := Net())
        with pytest.raises(RuntimeError) as raised:
            model(torch.ones(2, 5))
        debugger_module.close("pytorch", raised.value)
    step = trainprobe.store.reader.open_run(tmp_path).step(0, 0)
    (note,) = [note for note in step.notes if note.topic == "error"]
    assert step.signature(note.call).name == "aten.addmm"


@pytest.mark.parametrize("task", ["acc_check", "run_ut"])
def test_acc_check_fails_the_inaccurate_api_alone(tmp_path, task):
    model, top = Net(), {"custom_op_namespaces": ["tasktest"], "risk_level": "ALL"}
    options = {"black_list": ["relu"], "error_data_path": str(tmp_path / "errors")}
    with debugging(tmp_path, task, "L1", top, **options) as debugger:
        debugger.start()
        model(batch()).sum().backward()
        with pytest.warns(TrainprobeWarning, match="tasktest.coarse.0.forward fails"):
            torch.ops.tasktest.coarse(batch())
    table = {row.pop("API name"): row for row in rows(tmp_path, "accuracy_checking_result_*.csv")}
    assert list(table["Functional.linear.1"].values()) == ["pass", "pass", ""]
    assert [name for name, row in table.items() if "error" in row.values()] == ["tasktest.coarse.0"]
    assert "Functional.relu.0" not in table
    assert table["Tensor.reshape.0"]["Message"] == "it computes nothing"
    (kept,) = (tmp_path / "errors").rglob("*.pt")
    assert torch.equal(torch.load(kept), batch())


@pytest.mark.parametrize("mode", ["improve_precision", "add_noise", "bit_noise", "change_value"])
def test_free_benchmark_passes_a_healthy_bf16_model_and_finds_a_bad_kernel(tmp_path, mode):
    model, top = Net().bfloat16(), {"custom_op_namespaces": ["tasktest"]}
    options = {"pert_mode": mode, "fuzz_stage": "backward"}
    with debugging(tmp_path, "free_benchmark", "L1", top, **options) as debugger:
        debugger.start()
        model(batch().bfloat16()).sum().backward()
        with pytest.warns(TrainprobeWarning, match="fails"):
            torch.ops.tasktest.coarse(batch())
    (row,) = rows(tmp_path, "free_benchmark.csv")
    assert (row["api_name"], row["pert_mode"]) == ("tasktest.coarse.0.forward", mode)
    assert row["shape"] == "torch.Size([2, 3, 4])"


def test_free_benchmark_fix_feeds_the_wider_result_onward(tmp_path):
    x, top = batch(), {"custom_op_namespaces": ["tasktest"]}
    options = {"handler_type": "fix", "list": ["coarse.0"]}
    with debugging(tmp_path, "free_benchmark", "L1", top, **options) as debugger:
        debugger.start()
        fixed, untouched = torch.ops.tasktest.coarse(x), torch.ops.tasktest.coarse(x)
    assert torch.equal(fixed, x.double().exp().float())
    assert torch.equal(untouched, x.bfloat16().exp().float())


@pytest.fixture
def own_randomness(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(seeding._draws, "log", None)
    with torch.backends.cudnn.flags(), warnings.catch_warnings():
        yield
        seeding._draws.log = None
        seed_all()


def test_seed_all(own_randomness):
    seed_all(7)
    first = random.random(), torch.rand(1), torch.rand(1)
    seed_all(7, rm_dropout=True)
    assert (random.random(), torch.rand(1)) == first[:2]
    assert nn.Dropout(0.9)(torch.ones(50)).all()
    seed_all(7, is_enhanced=True)
    assert torch.rand(1) == torch.rand(1) == first[1]
    assert not nn.Dropout(0.9)(torch.ones(50)).all()
    with pytest.raises(TrainprobeError, match="seed from 0"):
        seed_all(-1)


def test_random_save_lists_each_place_once(tmp_path, own_randomness):
    random_save(tmp_path)
    for _ in range(2):
        torch.randn(1)
    with (tmp_path / "random_rank0.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row["api_name"] == "torch.randn"
    assert row["stack"].splitlines()[1] == " torch.randn(1)"
