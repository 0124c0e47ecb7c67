"""What stands in for msprobe.mindspore in PyNative, against the real framework."""

import csv
import json
import runpy
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import trainprobe
from support.dumping import agrees, document, entries, file_of
from support.paths import SHARED_SAMPLES
from trainprobe.compat import mindspore as compat
from trainprobe.compat.dumping.debugger import close
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning

pytestmark = pytest.mark.heavy
SAMPLES = SHARED_SAMPLES / "mindspore"
X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


@pytest.fixture(scope="module")
def ms():
    ms = pytest.importorskip("mindspore", reason="MindSpore is not installed")
    ms._c_expression.disable_multi_thread()  # they spin, which is slow on busy cores
    with suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
        ms.ops.reshape(ms.Tensor(X), (-1,))
    return ms


@contextmanager
def debugging(folder, task="statistics", level="mix", top=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"task": task, "level": level, "dump_path": str(folder), task: options, **(top or {})}
    (folder / "config.json").write_text(json.dumps(config))
    try:
        yield compat.PrecisionDebugger(folder / "config.json")
    finally:
        close("mindspore")


def network(ms, eps=1e-5):
    class Block(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.norm, self.fc = ms.nn.LayerNorm((8,), epsilon=eps), ms.nn.Dense(8, 8)

        def construct(self, x):
            return x + ms.mint.tanh(self.fc(self.norm(x))) * ms.ops.sigmoid(x)

    model = ms.nn.SequentialCell(ms.nn.Dense(6, 8), Block(), ms.nn.Dense(8, 3)).set_train()
    for number, parameter in enumerate(model.trainable_params()):
        values = np.random.default_rng(number).normal(size=parameter.shape)
        parameter.set_data(ms.Tensor(values.astype(np.float32) / 2))
    return model


def train(ms, model, debugger=None, optimizer=None):
    weights = model.trainable_params()
    optimizer, seen = optimizer or ms.nn.SGD(weights, 0.1), []
    for _ in range(2):
        debugger and debugger.start(model)
        gradients = ms.grad(lambda x: model(x).square().mean(), None, weights)(ms.Tensor(X))
        optimizer(gradients)
        debugger and (debugger.stop(), debugger.step())
        seen += [each.asnumpy().tobytes() for each in (*gradients, *weights)]
    return seen


def rows(folder, pattern):
    paths = sorted(folder.glob(pattern))
    return [row for path in paths for row in csv.DictReader(path.open(encoding="utf-8-sig"))]


@pytest.mark.filterwarnings("error::trainprobe.schema.errors.TrainprobeWarning")
def test_dumps_change_nothing_and_show_a_fault(ms, tmp_path):
    before, plain = (
        (ms.mint.tanh, dict(vars(ms.Tensor)), ms.nn.Cell.__call__),
        train(ms, network(ms)),
    )
    for name, task, eps in ("a", "tensor", 1e-5), ("b", "statistics", 1e-5), ("c", "tensor", 0.1):
        with debugging(tmp_path / name, task) as debugger:
            assert (train(ms, network(ms, eps), debugger) == plain) == (name != "c")
    assert before == (ms.mint.tanh, dict(vars(ms.Tensor)), ms.nn.Cell.__call__)
    assert document(tmp_path / "a")["framework"] == "mindspore"
    gradient = entries(tmp_path / "a")["Cell.0.Dense.parameters_grad.0"]["weight"][0]
    assert (
        np.load(file_of(tmp_path / "a", "dump_tensor_data") / gradient["data_name"]).tobytes()
        == plain[0]
    )
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "rounding"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "c").culprit.module == "1.norm"


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the samples in ../shared")
@pytest.mark.parametrize("level", ["L0", "L1"])
def test_entries_are_those_of_msprobe(ms, tmp_path, monkeypatch, level):
    monkeypatch.setenv("TRAINPROBE_MSPROBE_VERSION", "8")
    tiny = runpy.run_path(str(SAMPLES / "scripts/tiny.py"))
    net = tiny["ms_net"]()

    def loss(x, y):
        d = net(x) - y
        return (d * d).mean()

    with debugging(tmp_path, "statistics", level) as debugger:
        debugger.start(net)
        ms.value_and_grad(loss, None, net.trainable_params())(
            ms.Tensor(tiny["X"]), ms.Tensor(tiny["Y"])
        )
    sample = SAMPLES / f"msprobe_dumps/mindspore_statistics_{level}"
    theirs, ours = entries(sample), entries(tmp_path)
    # MindSpore computes no gradient of the targets, except for msprobe's hooks.
    differing = [name for name in theirs if not agrees(theirs[name], ours.get(name))]
    assert set(differing) <= {
        "Tensor.__sub__.0.backward",
        "Tensor.to.0.backward",
        "Tensor.to.1.backward",
    }
    assert trainprobe.compare(sample, tmp_path).status == "rounding"


def test_overflows_and_odd_values(ms, tmp_path):
    x = ms.Tensor(np.array([2, np.nan, 4], np.float32))
    with debugging(tmp_path, "overflow_check", "L1") as debugger:
        debugger.start()
        ms.mint.exp(ms.Tensor(X))
        with pytest.warns(TrainprobeWarning, match="overflow_nums"):
            ms.mint.add(x, x)
    ((name, entry),) = entries(tmp_path).items()
    assert name == "Mint.add.0.forward" and np.isnan(entry["output"][0]["Max"])
    with debugging(tmp_path / "d", "tensor", "debug") as debugger:
        odd = [ms.Tensor(X).astype(ms.bfloat16), ms.Tensor(X[:0]), ms.Tensor(True), ms.float16]
        debugger.save(odd, "odd")
        ms.grad(lambda x: (debugger.save(y := x.exp(), "y"), y.sum())[1])(ms.Tensor(X))
    saved = entries(tmp_path / "d", "debug.json")
    assert saved["odd.0.debug"][0]["dtype"] == "BFloat16" and saved["y_grad.0.debug"]["Mean"] == 1


def test_compiled_code_runs_as_before(ms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with debugging(tmp_path, level="L1") as debugger:
        debugger.start()
        kept = ms.mint.tanh

        @ms.jit
        def fused(x):
            return kept(x) + ms.ops.exp(x).sum()

        with pytest.warns(TrainprobeWarning, match="fused is compiled"):
            result = fused(ms.Tensor(X)).asnumpy()
    np.testing.assert_allclose(result, np.tanh(X) + np.exp(X).sum(), rtol=1e-5)
    assert list(entries(tmp_path)) == ["Jit.fused.0.forward"]


def test_the_callback_follows_model_train(ms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = network(ms)
    model = ms.Model(net, ms.nn.MSELoss(), ms.nn.SGD(net.trainable_params(), 0.1))
    data = ms.dataset.NumpySlicesDataset((X, X[:, :3].copy()), shuffle=False).batch(2)
    with debugging(tmp_path, level="L0", top={"step": [1]}) as debugger:
        model.train(1, data, [compat.MsprobeInitStep(), compat.MsprobeStep(debugger)])
    assert [path.name for path in tmp_path.glob("step*")] == ["step1"]
    assert {"Cell.1.fc.Dense.backward.0", "Cell.0.Dense.forward.0"} < entries(
        tmp_path, step=1
    ).keys()


def test_seed_all_repeats_draws_and_removes_dropout(ms):
    x, layer = ms.Tensor(X), ms.nn.Dropout(p=0.5).set_train()
    drawn = []
    try:
        for _ in range(2):
            compat.seed_all(3, rm_dropout=True)
            drawn.append(ms.nn.Dense(2, 2).weight.asnumpy().tobytes())
            assert layer(x) is x and ms.ops.dropout(x, 0.5) is x
    finally:
        compat.seed_all(3)
    assert drawn[0] == drawn[1] and (layer(x).asnumpy() == 0).any()


def test_monitors_write_their_rows(ms, tmp_path, monkeypatch):
    monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path))
    wanted = (
        "xy_distribution",
        "all_xy",
        "wg_distribution",
        "mv_distribution",
        "param_distribution",
    )
    config = {**dict.fromkeys(wanted, True), "ops": ["max", "norm", "nans", "zeros"]}
    (tmp_path / "monitor.json").write_text(json.dumps(config))
    models = network(ms), network(ms)
    optimizers = [ms.nn.Adam(each.trainable_params()) for each in models]
    plain = train(ms, models[0], None, optimizers[0])
    monitor = compat.TrainerMon(tmp_path / "monitor.json")
    monitor.set_monitor(models[1], optimizers[1])
    with debugging(tmp_path / "probe", "grad_probe") as debugger, warnings.catch_warnings():
        warnings.simplefilter("error", TrainprobeWarning)
        debugger.monitor(optimizers[1])
        assert train(ms, models[1], None, optimizers[1]) == plain
    monitor.stop()
    norm = pytest.approx(np.linalg.norm(np.frombuffer(plain[0], np.float32)), abs=1e-5)
    assert float(rows(tmp_path, "*/grad_reduced_0-0.csv")[0]["norm"]) == norm
    assert float(rows(tmp_path, "probe/rank0/grad_summary_0.csv")[0]["norm"]) == norm
    for kind in "actv", "actv_grad":
        assert "1.fc.output" in {row["name"] for row in rows(tmp_path, f"*/{kind}_1-1.csv")}
    assert rows(tmp_path, "*/exp_avg_1-1.csv") and rows(tmp_path, "*/param_updated_1-1.csv")


@pytest.mark.parametrize(
    ("task", "level", "top", "cause"),
    [
        ("free_benchmark", "L1", {}, "only PyTorch"),
        ("overflow_check", "L2", {}, "kernel dump"),
        ("statistics", "L2", {}, "Ascend"),
        ("tensor", "L1", {"enable_dataloader": True}, "MsprobeStep"),
    ],
)
def test_what_is_missing_is_refused(ms, tmp_path, task, level, top, cause):
    with pytest.raises(TrainprobeError, match=cause), debugging(tmp_path, task, level, top):
        pass


def test_recomputation_and_a_recording_go_with_a_dump(ms, tmp_path):
    def recomputed():
        model = network(ms)
        model[1].recompute()
        return model

    plain = train(ms, recomputed())
    with warnings.catch_warnings():
        warnings.simplefilter("error", TrainprobeWarning)
        with debugging(tmp_path / "alone") as debugger:
            assert train(ms, recomputed(), debugger) == plain
        model = network(ms)
        with trainprobe.record(model, tmp_path / "run"), debugging(tmp_path / "both") as debugger:
            train(ms, model, debugger)
    assert entries(tmp_path / "alone")["Cell.1.fc.Dense.forward.1"]["is_recompute"]
    assert trainprobe.compare(tmp_path / "run", tmp_path / "both").status in (
        "identical",
        "rounding",
    )
