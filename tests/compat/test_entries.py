import copy
import json
import types
import zlib

import pytest
import torch
from torch import nn

import trainprobe
from support.dumping import Net, batch, debugging, document, dump, entries, file_of, saved
from trainprobe import TrainprobeError, TrainprobeWarning
from trainprobe.compat import PrecisionDebugger, module_dump, module_dump_end

FC = "Module.block.fc.Linear"


def test_entries_have_msprobes_names_in_order_of_completion(tmp_path):
    names = list(dump(tmp_path))
    assert names[:4] == [
        "Functional.linear.0.forward",
        "Module.first.Linear.forward.0",
        "Functional.layer_norm.0.forward",
        "Module.block.norm.LayerNorm.forward.0",
    ]
    order = "Tensor.__add__.0.backward", f"{FC}.parameters_grad.0", "Module.block.Block.backward.0"
    assert [name for name in names if name in order] == list(order)
    parents = document(tmp_path, "construct.json")
    assert parents["Functional.linear.1.backward"] == f"{FC}.backward.0"
    assert parents["Module.block.Block.forward.0"] is None
    groups = document(tmp_path, "stack.json").values()
    (frames,) = [frames for listed, frames in groups if "Tensor.__mul__.0.forward" in listed]
    assert frames[0].endswith("in forward, \n return x + self.act(self.fc(self.norm(x))) * 0.5")


def test_backward_entries_hold_each_modules_own_share_even_around_an_in_place_relu(tmp_path):
    model = Net()
    found = dump(tmp_path, "tensor", "L0", model=copy.deepcopy(model))
    x = model.first(batch())
    normed_input = x.clone()
    linear = model.block.fc(model.block.norm(normed_input))
    activated = linear.relu()
    loss = model.last((x + activated * 0.5).reshape(-1, 8)).square().sum()
    expected = {
        ("Module.block.Block.backward.0", "output"): x,
        ("Module.block.norm.LayerNorm.backward.0", "output"): normed_input,
        (f"{FC}.backward.0", "input"): linear,
        ("Module.block.act.ReLU.backward.0", "output"): linear,
        ("Module.block.act.ReLU.backward.0", "input"): activated,
        (f"{FC}.parameters_grad.0", "weight"): model.block.fc.weight,
    }
    for (name, key), tensor in expected.items():
        (gradient,) = torch.autograd.grad(loss, tensor, retain_graph=True)
        assert torch.equal(saved(tmp_path, found[name][key][0]), gradient), name


def test_an_input_is_described_before_it_is_overwritten(tmp_path):
    relu = dump(tmp_path, "tensor", "L1", summary_mode="md5")["Functional.relu.0.forward"]
    before, after = relu["input_args"][0], relu["output"][0]
    assert before["Min"] < 0 == after["Min"]
    assert before["data_name"] == "Functional.relu.0.forward.input.0.pt"
    assert before["md5"] == f"{zlib.crc32(saved(tmp_path, before).numpy().tobytes()):08x}"


def test_scope_and_list_select_and_keep_the_numbers(tmp_path):
    scope = [f"{FC}.forward.0", "Tensor.__mul__.0.forward"]
    scoped = list(dump(tmp_path / "a", scope=scope))
    assert scoped[0] == "Functional.linear.1.forward"
    assert (len(scoped), scoped[-1]) == (5, scope[1])
    listed = set(dump(tmp_path / "b", list=["fc.Linear"], data_mode=["backward"]))
    assert listed == {"Functional.linear.1.backward", f"{FC}.backward.0", f"{FC}.parameters_grad.0"}
    with pytest.warns(TrainprobeWarning, match="list: 'conv' matched nothing"):
        assert dump(tmp_path / "c", list=["conv"]) == {}


def test_data_mode_risk_level_and_tensor_list(tmp_path):
    found = dump(tmp_path / "a", level="L1", data_mode=["output"], tensor_list=["relu.0.forward"])
    assert {key for entry in found.values() for key in entry} == {"output"}
    tensors = [path.name for path in file_of(tmp_path / "a", "dump_tensor_data").iterdir()]
    assert tensors == ["Functional.relu.0.forward.output.0.pt"]
    assert "Tensor.reshape.0.forward" not in found
    assert "Tensor.reshape.0.forward" in dump(tmp_path / "b", top={"risk_level": "ALL"})
    core = dump(tmp_path / "c", level="L1", top={"risk_level": "CORE"})
    assert set(core) == {"Functional.layer_norm.0.forward", "Functional.layer_norm.0.backward"}


def test_async_dump_structure_and_extra_info(tmp_path):
    plain = dump(tmp_path / "a", "tensor")
    late = dump(tmp_path / "b", "tensor", top={"async_dump": True, "extra_info": False})
    assert late == plain
    assert saved(tmp_path / "b", late["Functional.relu.0.forward"]["input_args"][0]).min() < 0
    assert not list((tmp_path / "b").glob("*/*/stack.json"))
    assert dump(tmp_path / "c", "structure") == {}
    assert document(tmp_path / "c", "construct.json") == document(tmp_path / "a", "construct.json")


def test_precision_decides_whether_a_half_norm_overflows(tmp_path):
    norms = []
    for precision in "low", "high":
        with debugging(tmp_path / precision, level="L1", top={"precision": precision}) as debugger:
            debugger.start()
            torch.full((1000,), 3000.0).half().abs()
        norms.append(entries(tmp_path / precision)["Tensor.abs.0.forward"]["output"][0]["Norm"])
    assert norms == [float("inf"), pytest.approx(3000 * 1000**0.5)]


def test_steps_ranks_and_restarts(tmp_path):
    model = Net()
    with debugging(tmp_path, level="L0", top={"step": ["11-12"], "rank": [3]}) as debugger:
        debugger.set_init_step(10)
        for _ in range(4):
            for _ in range(2):
                PrecisionDebugger(tmp_path / "config.json").start([model], rank_id=3)
                model(batch())
                PrecisionDebugger.stop()
                model(batch())
            PrecisionDebugger.step()
    folders = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*"))
    assert folders == ["step11/rank3", "step12/rank3"]
    names = [name for name in entries(tmp_path, step=12) if "last" in name]
    assert names == ["Module.0.last.Linear.forward.0", "Module.0.last.Linear.forward.1"]


def test_token_range_counts_model_calls(tmp_path):
    model = Net()
    with debugging(tmp_path, level="L1", list=["linear.0", "linear.3"]) as debugger:
        debugger.start(model, token_range=[1, 2])
        for token in range(4):
            model(torch.ones(token + 1, 4))
    shapes = [entry["input_args"][0]["shape"] for entry in entries(tmp_path).values()]
    assert shapes == [[2, 4], [3, 4]]


def test_slice_and_request_id_keep_part_of_each_tensor(tmp_path):
    options = {"slice": [{"dim": 1, "size": 4, "begin": 1, "end": 3}], "request_id": "b"}
    x = torch.arange(24.0).view(6, 4)
    with debugging(tmp_path, "tensor", "L1", **options) as debugger:
        with pytest.raises(TrainprobeError, match="scheduled_tokens"):
            debugger.start()
        debugger.start(scheduled_tokens={"a": 1, "b": 2, "c": 3})
        x.abs()
    output = entries(tmp_path)["Tensor.abs.0.forward"]["output"][0]
    assert torch.equal(saved(tmp_path, output), x[1:3, 1:3])


def test_dump_enable_is_read_again(tmp_path):
    with debugging(tmp_path, level="L1", top={"dump_enable": False}) as debugger:
        config = tmp_path / "config.json"
        for _ in range(2):
            debugger.start()
            batch().sum()
            debugger.step()
            config.write_text(config.read_text().replace("false", "true"))
    assert [path.name for path in tmp_path.glob("step*")] == ["step1"]


def test_enable_dataloader_makes_each_batch_a_step(tmp_path):
    with debugging(tmp_path, level="L1", top={"enable_dataloader": True}):
        for _ in range(2):
            for x in torch.utils.data.DataLoader([1.0, 2.0]):
                x.exp()
    assert [list(entries(tmp_path, step=n)) for n in range(4)] == [["Tensor.exp.0.forward"]] * 4
    assert file_of(tmp_path).parent.name == "rank"


def test_custom_apis_and_module_dump(tmp_path):
    library, model = types.ModuleType("kernels"), Net()
    library.twice = original = lambda x: x * 2
    torch.library.custom_op("dumptest::same", mutates_args=(), schema="(Tensor x) -> Tensor")(
        lambda x: x.clone()
    )
    x = batch()
    with debugging(tmp_path, level="L1", top={"custom_op_namespaces": ["dumptest"]}) as debugger:
        debugger.register_custom_api(library, "twice", "My")
        debugger.start()
        library.twice(x)
        debugger.restore_custom_api(library, "twice")
        assert library.twice is original
        torch.ops.dumptest.same(x)
        module_dump(model.first, "mine")
        model.first(x)
        module_dump_end()
        x.exp()
    expected = "My.twice.0.forward dumptest.same.0.forward Module.mine.Linear.forward.0"
    assert list(entries(tmp_path)) == [*expected.split(), "Tensor.exp.0.forward"]


def test_save_keeps_nested_values_and_their_gradients_inside_the_folder(tmp_path):
    x = torch.ones(2, requires_grad=True)
    with debugging(tmp_path, "tensor", "debug") as debugger:
        y = x * 3
        debugger.save({"y": y, "n": [1, "a"]}, "pair")
        debugger.save(y, "../../out", save_backward=False)
        (y * y).sum().backward()
        debugger.step()
    found = entries(tmp_path, "debug.json")
    assert list(found) == ["pair.0.debug", "../../out.0.debug", "pair_grad.0.debug"]
    assert found["pair.0.debug"]["n"][1] == {"type": "str", "value": "a"}
    assert saved(tmp_path, found["pair_grad.0.debug"]["y"]).tolist() == [6, 6]
    assert {path.parent.name for path in tmp_path.rglob("*.pt")} == {"dump_tensor_data"}


def test_a_model_is_needed_for_modules(tmp_path):
    with debugging(tmp_path) as debugger:
        with pytest.raises(TrainprobeError, match=r"Call start\(model\)"):
            debugger.start()
        with pytest.raises(TrainprobeError, match="grad_probe"):
            debugger.monitor(nn.Identity())
        debugger.start(Net())


def test_compare_places_a_fault_from_two_dumps(tmp_path):
    faulty = Net()
    faulty.block.norm.eps = 0.1
    for name, model in ("a", Net()), ("b", Net()), ("c", faulty):
        dump(tmp_path / name, model=model, summary_mode="md5")
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "identical"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "c").culprit.module == "block.norm"


class SelfAttending(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.attention = nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)

    def forward(self, x):
        x = self.rnn(x)[0]
        return self.attention(x, x, x)[0]


def test_a_tensor_passed_twice_shows_no_sum_in_place_of_each_uses_gradient(tmp_path):
    found = dump(tmp_path, level="L0", model=SelfAttending())
    assert found["Module.attention.MultiheadAttention.backward.0"]["output"] == [None] * 3
    assert found["Module.rnn.LSTM.backward.0"]["input"][0]["Norm"] > 0


def test_version_8_has_entries_for_lstm(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_MSPROBE_VERSION", "8")
    found = dump(tmp_path, level="L1", model=SelfAttending())
    assert {"VF.lstm.0.forward", "VF.lstm.0.backward"} <= found.keys()
    assert "lstm" not in vars(torch._VF)


@pytest.mark.parametrize("scalar", [10**400, -(10**400)], ids=["positive", "negative"])
def test_a_scalar_beyond_floats_is_compared(tmp_path, scalar):
    for name in "ab":
        dump(tmp_path / name)
    content = document(tmp_path / "b")
    content["data"]["Tensor.__mul__.0.forward"]["input_args"][1] = {"type": "int", "value": scalar}
    content["data"]["Tensor.__mul__.0.forward"]["output"][0]["Max"] *= 2
    file_of(tmp_path / "b").write_text(json.dumps(content))
    for pair in "ab", "ba":
        verdict = trainprobe.compare(*(tmp_path / name for name in pair))
        assert verdict.culprit.op == "Tensor.__mul__.0.forward"


def test_bfloat16_has_the_checksum_of_its_stored_bytes_and_agrees_with_a_run(tmp_path):
    model, x = Net().bfloat16(), batch().bfloat16()
    with trainprobe.record(model, tmp_path / "run"):
        found = dump(tmp_path / "dump", level="L0", model=model, x=x, summary_mode="md5")
    stored = x.view(torch.int16).numpy().tobytes()
    (described,) = found["Module.first.Linear.forward.0"]["input_args"]
    assert described["md5"] == f"{zlib.crc32(stored):08x}"
    assert trainprobe.compare(tmp_path / "run", tmp_path / "dump").status == "rounding"


def test_the_gradient_of_a_bias_before_a_norm_is_taken_for_noise(tmp_path):
    for name, order in ("a", [0, 1, 2, 3, 4]), ("b", [3, 1, 4, 0, 2]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 6, 3), nn.BatchNorm1d(6), nn.Conv1d(6, 2, 1))
        dump(tmp_path / name, model=model, x=torch.randn(5, 3, 9)[order])
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "rounding"
