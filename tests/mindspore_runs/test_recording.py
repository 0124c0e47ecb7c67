"""record() on real MindSpore, in PyNative mode."""

import contextlib
import warnings
from pathlib import Path

import numpy as np
import pytest

import trainprobe
from trainprobe import callbacks
from trainprobe.numerics.fingerprint import decode
from trainprobe.schema.errors import DivergenceError, TrainprobeError, TrainprobeWarning
from trainprobe.schema.records import FAILED, RECOMPUTED, Kind, Origin, Phase
from trainprobe.store.history import StoredRank, history_files
from trainprobe.store.reader import open_run

pytestmark = pytest.mark.heavy
ms = nn = ops = None
X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def framework(tmp_path, monkeypatch):
    global ms, nn, ops
    monkeypatch.chdir(tmp_path)  # MindSpore leaves files where it runs
    ms = pytest.importorskip("mindspore", reason="needs MindSpore: install the mindspore extra")
    nn, ops = ms.nn, ms.ops
    # Its threads spin, so on busy cores each kernel takes 10 ms. test_msrun.py keeps them.
    ms._c_expression.disable_multi_thread()
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first kernel
        ops.Reshape()(ms.Tensor(X), (-1,))
    with warnings.catch_warnings():
        warnings.simplefilter("error", TrainprobeWarning)
        yield


def network(middle=None, scale=0.5, wrap=lambda construct: construct):
    class Middle(nn.Cell):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = nn.Dense(8, 8), nn.LayerNorm((8,))

        @wrap
        def construct(self, x):
            return ops.tanh(self.norm(self.dense(x)) * scale)

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Dense(4, 8), nn.BatchNorm1d(8)
            self.middle, self.last = middle or Middle(), nn.Dense(8, 2)

        def construct(self, x):
            x = self.norm(self.first(x))
            return self.last(self.middle(x) + x[:, :1])

    net, generator = Net().set_train(), np.random.default_rng(1)
    for weight in net.trainable_params():
        weight.set_data(ms.Tensor(generator.normal(size=weight.shape), ms.float32))
    return net


def cell(forward, backward=None):
    methods = {"construct": lambda self, x: forward(x)}
    if backward:
        methods["bprop"] = lambda self, x, out, gradient: (backward(gradient),)
    return type("Custom", (nn.Cell,), methods)()


def eager_sgd(weights, rate):
    class Plain(nn.Optimizer):  # MindSpore's own are compiled, which takes a second each
        def construct(self, gradients):
            for weight, gradient in zip(self.parameters, gradients, strict=True):
                ops.assign_sub(weight, gradient * rate)

    return Plain(rate, weights)


def train(net, folder=None, count=2, make_optimizer=eager_sgd, rate=0.01, wrap=None, **options):
    """Returns the bytes of all losses and weights."""
    optimizer, losses = make_optimizer(net.trainable_params(), rate), []

    def loss_of(x):
        return (net(x) ** 2).mean()

    gradients_of = ms.value_and_grad(loss_of, None, optimizer.parameters)

    def train_step(x):
        loss, gradients = gradients_of(x)
        optimizer(gradients)
        return loss

    train_step = wrap(train_step) if wrap else train_step
    with trainprobe.record(net, folder, **options) if folder else contextlib.nullcontext():
        losses += [train_step(ms.Tensor(X + step)) for step in range(count)]
    return [each.asnumpy().tobytes() for each in (*losses, *net.get_parameters())]


def calls(folder, number=0, kind=Kind.OPERATOR):
    step = open_run(folder).step(0, number)
    found = [(step.signature(i), call, step.module_path(i)) for i, call in enumerate(step.calls)]
    return step, [each for each in found if each[0].kind == kind]


def where(verdict):
    return verdict.status, verdict.culprit.module, verdict.culprit.phase


@pytest.mark.parametrize("options", [{}, {"depth": "modules"}, {"tensors": True}])
def test_the_training_is_bit_identical_and_two_recordings_agree(options):
    def noisy():
        trainprobe.seed_everything(3, deterministic=False)
        return network(nn.SequentialCell(nn.Dropout(p=0.3), nn.GELU()))

    wrapped = nn.Cell.__call__, ms.Tensor.__setitem__
    plain = train(noisy())
    assert train(noisy(), "a", **options) == train(noisy(), "b", **options) == plain
    assert trainprobe.compare("a", "b").status == "identical"
    assert trainprobe.find_nonfinite("a").status == "clean"
    assert (nn.Cell.__call__, ms.Tensor.__setitem__) == wrapped


def test_a_step_has_every_phase_and_an_unbroken_dataflow():
    train(network(), "run")
    step, operators = calls("run", 1)
    named = {(s.name, s.overload, call.phase, path) for s, call, path in operators}
    assert named >= {
        ("aten.mm", "MatMul", Phase.FORWARD, "middle.dense"),
        ("aten.tanh_backward", "TanhGrad", Phase.BACKWARD, "middle"),
        ("aten.native_layer_norm_backward", "LayerNormBackward", Phase.BACKWARD, "middle.norm"),
        ("aten.sub_", "AssignSub", Phase.OPTIMIZER, ""),
    }
    producers, gradients = step.producers(), calls("run", 1, Kind.GRADIENT)[1]
    assert len(gradients) == 10 and all(producers[call.inputs[0]] >= 0 for _, call, _ in gradients)
    weights = {call.inputs[0] for call in step.calls if call.phase <= Phase.PARAMETER}
    unexplained = [
        value
        for value, record in enumerate(step.values)
        if record.origin in (Origin.EXTERNAL, Origin.UNRECORDED) and step.size(value) > 1
    ]
    assert set(unexplained) <= weights
    assert [s.name for s, _, _ in calls("run", 1, Kind.BUFFER)[1]][:1] == ["moving_mean"]


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_faults_are_placed(depth):
    train(network(), "a", depth=depth)
    train(network(scale=0.51), "forward", depth=depth)
    assert where(verdict := trainprobe.compare("a", "forward")) == ("diverged", "middle", "forward")
    assert verdict.culprit.file == __file__
    for name, factor in ("b", 1.0), ("backward", 1.01):
        train(network(cell(lambda x: x * 1.0, lambda g, f=factor: g * f)), name, depth=depth)
    assert where(trainprobe.compare("b", "backward")) == ("diverged", "middle", "backward")


def test_a_compiled_optimizer_shows_its_settings_and_new_weights():
    plain = train(network(), make_optimizer=nn.Adam)
    assert train(network(), "a", make_optimizer=nn.Adam) == plain
    train(network(), "b", make_optimizer=nn.Adam, rate=0.02)
    ((settings, _, _),) = calls("a", 1, Kind.OPTIMIZER)[1]
    assert settings.arguments["param_groups[0].betas[1]"] == 0.999
    assert "update is compiled" in str(trainprobe.compare("a", "a"))
    verdict = trainprobe.compare("a", "b")
    assert verdict.culprit.phase == "optimizer" and "lr is 0.02" in verdict.culprit.reason


def test_nan_is_counted_and_traced_in_both_directions():
    train(network(cell(ops.log)), "forward", count=1)
    verdict = trainprobe.find_nonfinite("forward")
    assert (*where(verdict), verdict.culprit.op) == ("nonfinite", "middle", "forward", "aten.log")
    step, operators = calls("forward")
    (call,) = (c for s, c, _ in operators if s.name == "aten.log")
    assert 0 < decode(step.values[call.outputs[0]].fingerprint).nan < 48
    train(network(cell(lambda x: ops.sqrt(ops.abs(x) * 0))), "backward", count=1)
    assert where(trainprobe.find_nonfinite("backward")) == ("nonfinite", "middle", "backward")


def test_saved_values_and_tensors_are_the_real_ones():
    net = network()
    with trainprobe.record(net, "run", tensors="last") as run:

        def loss(x):
            run.save("out", {"y": (y := net(x)), "n": 3, "narrow": x.astype(ms.bfloat16)})
            return (y * 3).sum(), y

        (_, y), _ = ms.value_and_grad(loss, None, net.trainable_params(), True)(ms.Tensor(X))
    step, ((signature, saved, _),) = calls("run", kind=Kind.SAVED)
    assert signature.arguments == {"out.n": 3}
    assert np.array_equal(step.tensor(saved.inputs[0]), y.asnumpy())
    assert np.allclose(step.tensor(saved.inputs[1]).astype(np.float32), X, rtol=0.01)
    ((_, gradient, _),) = calls("run", kind=Kind.SAVED_GRADIENT)[1]
    assert (step.tensor(gradient.inputs[0]) == 3).all()
    held = {path for _, call, path in calls("run")[1] if step.saved(call.outputs[0])}
    assert "last" in held and "first" not in held
    assert len(calls("run", kind=Kind.GRADIENT)[1]) == 10  # without an optimizer too


def test_selection():
    train(network(), "steps", count=4, steps="1-2", modules="middle")
    assert open_run("steps").processes[0].step_numbers == [1, 2]
    assert {path.partition(".")[0] for _, _, path in calls("steps", 2)[1]} == {"middle"}
    train(network(scale=0.6), "other", count=4, steps="1-2", modules="middle")
    assert trainprobe.compare("steps", "other").status == "diverged"
    train(network(), "kernels", operators="Tanh,mm", phases="forward")
    assert {s.name for s, _, _ in calls("kernels")[1]} == {"aten.tanh", "aten.mm", "aten.transpose"}
    train(network(), "structure", depth="structure")
    assert not any(value.fingerprint for value in calls("structure")[0].values)


def test_unseen_views_and_assignments_keep_the_dataflow():
    with trainprobe.record(None, "run"):
        x = ms.Tensor(X) * 2
        x[0] = float("nan")
        network()(x[:3] + 1)
    verdict = trainprobe.find_nonfinite("run")
    assert verdict.culprit.op == "aten.index_put_", verdict


def test_recomputation_is_marked_and_changes_nothing():
    net = network()
    net.middle.recompute()
    assert train(net, "b") == train(network(), "a")
    assert any(call.flags & RECOMPUTED for _, call, _ in calls("b")[1])
    assert trainprobe.compare("a", "b").status == "identical"


@pytest.mark.parametrize("mode", ["ast", "bytecode"])
def test_a_compiled_cell_is_one_unit(mode):
    wrap = ms.jit(capture_mode=mode)
    train(network(), "eager", count=1)
    train(network(wrap=wrap), "same", count=1)
    assert not [path for _, _, path in calls("same")[1] if path.startswith("middle.")]
    verdict = trainprobe.compare("eager", "same")
    assert verdict.status in ("identical", "rounding") and "under jit" in str(verdict)
    train(network(scale=0.6), "other", count=1)
    assert where(trainprobe.compare("other", "same")) == ("diverged", "middle", "forward")


def test_a_compiled_step_shows_weights_and_loss_and_never_passes_for_an_eager_one():
    options = {"make_optimizer": nn.SGD, "wrap": ms.jit}
    assert train(network(), "a", **options) == train(network(), **options)
    assert open_run("a").processes[0].step_numbers == [0, 1]
    train(network(scale=0.6), "b", **options)
    assert trainprobe.compare("a", "b").status == "diverged"
    train(network(), "eager")
    assert trainprobe.compare("eager", "a").status == "inconclusive"


def test_a_skipped_update_ends_a_step():
    net, scaler = network(), ms.amp.StaticLossScaler(2.0**10)
    optimizer = eager_sgd(net.trainable_params(), 0.01)
    gradients_of = ms.grad(lambda x, k: scaler.scale(net(x).sum()) * k, None, optimizer.parameters)
    with trainprobe.record(net, "run"):
        for factor in 1e38, 1.0:
            gradients = scaler.unscale(gradients_of(ms.Tensor(X), factor))
            if ms.amp.all_finite(gradients):
                optimizer(gradients)
    assert open_run("run").processes[0].step_numbers == [0, 1]
    assert calls("run")[0].end.scaled


def test_the_trainings_own_error_passes_and_is_kept():
    with pytest.raises(ValueError, match="MatMul"):
        train(network(cell(lambda x: ops.MatMul()(x, x))), "run")
    assert [path for _, call, path in calls("run")[1] if call.flags & FAILED] == ["middle"]
    assert train(network(), "after") == train(network())


def test_without_a_dispatch_mode_cells_are_recorded_and_that_is_said(monkeypatch):
    monkeypatch.setattr("trainprobe.capture.mindspore.private.HAS_DISPATCH_MODE", False)
    with pytest.warns(TrainprobeWarning, match="only Cells are recorded"):
        train(network(), "run", count=1)
    assert not calls("run")[1] and calls("run", kind=Kind.BOUNDARY_GRADIENT)[1]
    with pytest.raises(TrainprobeError, match="operators cannot be honoured"):
        train(network(), "other", operators="mm")


def test_against_stops_at_the_fault():
    train(network(), "a")
    with pytest.raises(DivergenceError) as raised:
        train(network(scale=0.6), "b", against="a", stop=True)
    assert raised.value.verdict.culprit.module == "middle"
    assert calls("b")[0].tensors


def test_dropout_can_be_turned_off():
    dropping = nn.SequentialCell(nn.Dropout(p=0.5), cell(lambda x: ops.dropout(x, 0.5)))
    assert train(network(dropping), "run", dropout=False) == train(network(nn.Identity()))


@pytest.mark.parametrize("name", ["widen", "on_cpu", "random_on_cpu", "inside_compiled"])
def test_what_mindspore_cannot_honour_is_refused_by_name(name, tmp_path):
    with pytest.raises(TrainprobeError, match=f"{name} cannot be honoured under MindSpore"):
        train(network(), "run", **{name: "middle"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("job", ["record", "monitor"])
def test_the_callback_for_model_train(job):
    net = network()
    data = ms.dataset.NumpySlicesDataset((X, X[:, :2]), shuffle=False).batch(3)
    model = ms.train.Model(net, nn.MSELoss(), eager_sgd(net.trainable_params(), 0.01))
    model.train(1, data, callbacks=[callbacks.mindspore(job, "run")])
    if job == "monitor":
        assert StoredRank(history_files(Path("run"))[0]).steps.tolist() == [0, 1]
    else:
        assert open_run("run").processes[0].step_numbers == [0, 1]
        assert "middle.dense" in {path for _, _, path in calls("run", 1, Kind.GRADIENT)[1]}
        assert trainprobe.find_nonfinite("run").status == "clean"


def test_text_is_hidden_and_options_are_not():
    class Tagger(nn.Dense):
        def construct(self, x, text, mode):
            return super().construct(x)

    net = Tagger(4, 2)
    net.greeting = "hello, swordfish"
    with trainprobe.record(net, "run"):
        net(ms.Tensor(X), "the patient has swordfish", mode="batchmean")
    stored = b"".join(path.read_bytes() for path in Path("run").glob("rank0.*"))
    assert b"swordfish" not in stored and b"batchmean" in stored


def test_infinite_moments_of_an_optimizer(tmp_path):
    net = nn.Dense(4, 2)
    optimizer = nn.Adam(net.trainable_params())
    gradients_of = ms.grad(lambda x: net(x).sum() * 1e25, None, net.trainable_params())
    with trainprobe.record(net, tmp_path / "run"):
        optimizer(gradients_of(ms.Tensor(X)))
    assert np.isfinite(net.weight.asnumpy()).all()
    verdict = trainprobe.find_nonfinite(tmp_path / "run")
    assert verdict.status == "nonfinite" and "weight.moment2" in str(verdict), verdict
