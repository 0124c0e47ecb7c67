"""The monitor of MindSpore trainings, against the real framework."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

import trainprobe
from trainprobe.cli.main import main
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def ms():
    ms = pytest.importorskip("mindspore", reason="MindSpore is not installed")
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
        ms.ops.Reshape()(ms.Tensor([1.0]), (-1,))
    return ms


def network(ms, dropout=0.0):
    layers = ms.nn.Dense(6, 8), ms.nn.Tanh(), ms.nn.Dropout(p=dropout), ms.nn.Dense(8, 3)
    model = ms.nn.SequentialCell(*layers).set_train()
    for number, parameter in enumerate(model.trainable_params()):
        parameter.set_data(ms.Tensor(values(number, *parameter.shape) / 2))
    return model


def values(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def gradients_of(ms, model, scale=1.0):
    def loss(x):
        return model(x).square().mean() * scale

    return ms.grad(loss, None, model.trainable_params())


def train(ms, model, optimizer, steps, spoil=lambda step: 1.0):
    for step in range(steps):
        optimizer(gradients_of(ms, model, spoil(step))(ms.Tensor(values(step, 4, 5, 6))))


def trend(capsys, *folders):
    capsys.readouterr()
    code = main(["trend", *map(str, folders), "--json"])
    return code, json.loads(capsys.readouterr().out)


def by_key(rows):
    return {tuple(row[n] for n in ("step", "kind", "name", "micro", "metric")): row for row in rows}


def test_rows_and_trend_agree_with_a_pytorch_twin(ms, tmp_path, capsys):
    import torch

    model, ours, theirs = network(ms), [], []
    layers = torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Dropout(0.0), torch.nn.Linear(8, 3)
    twin = torch.nn.Sequential(*layers)
    trainprobe.copy_weights(model, twin)
    options = {
        "measures": "default,activations,inputs,activation_gradients,spread,similarity,moments,"
        "micro_gradients,weights_before,spectrum,underflow,histogram,signs,agreement",
        "metrics": {"peak": lambda tensor: tensor.abs().max()},
    }
    optimizer = ms.nn.Adam(model.trainable_params(), 0.01)
    with trainprobe.monitor(model, optimizer, tmp_path / "ms", callback=ours.extend, **options):
        train(ms, model, optimizer, 4)
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    with trainprobe.monitor(twin, optimizer, tmp_path / "pt", callback=theirs.extend, **options):
        for step in range(4):
            optimizer.zero_grad()
            twin(torch.from_numpy(values(step, 4, 5, 6))).square().mean().backward()
            optimizer.step()
    ours, theirs = by_key(ours), by_key(theirs)
    assert theirs.keys() <= ours.keys()
    for key, row in theirs.items():
        for column, value in row.items():
            if isinstance(value, float):
                value = pytest.approx(value, rel=2e-3, abs=1e-5, nan_ok=True)
            assert ours[key][column] == value, (key, column)
    assert trend(capsys, tmp_path / "pt", tmp_path / "ms")[0] == 0

    model = network(ms)
    optimizer = ms.nn.Adam(model.trainable_params(), 0.01)
    with trainprobe.monitor(model, optimizer, tmp_path / "doubled"):
        train(ms, model, optimizer, 4, lambda step: 1.0 + (step == 2))
    code, found = trend(capsys, tmp_path / "pt", tmp_path / "doubled")
    assert (code, found["culprit"]["step"]) == (1, 2)


def test_training_and_random_state_stay_the_same(ms, tmp_path):
    def trained(watched):
        ms.set_seed(1)
        ms.manual_seed(1)
        model = network(ms)
        optimizer = ms.nn.SGD(model.trainable_params(), 0.1)
        metrics = {"rude": lambda tensor: tensor.asnumpy().fill(0) or 0, "draws": draw}
        with trainprobe.monitor(
            model, optimizer, tmp_path / str(watched), measures=watched, metrics=metrics
        ):
            train(ms, model, optimizer, 2)
        return [p.asnumpy().tobytes() for p in (*model.get_parameters(), ms.get_rng_state())]

    def draw(tensor):
        return ms.default_generator.manual_seed(5).initial_seed()

    call = ms.nn.Cell.__call__
    with pytest.warns(TrainprobeWarning) as told:
        assert trained("all") == trained("none")
    assert ms.nn.Cell.__call__ is call
    (own,) = (str(each.message) for each in told if each.category is TrainprobeWarning)
    assert "attention and collectives cannot be measured" in own


def test_a_measure_that_cannot_be_taken_is_refused(ms, tmp_path):
    with pytest.raises(TrainprobeError, match="attention cannot be measured"):
        trainprobe.monitor(network(ms), None, tmp_path / "run", measures="attention").__enter__()
    assert not (tmp_path / "run").exists()


def test_a_nan_is_told(ms, tmp_path, capsys):
    model, told = network(ms), []
    optimizer = ms.nn.SGD(model.trainable_params(), 0.1)
    with trainprobe.monitor(model, optimizer, tmp_path, on_alert=told.append):
        train(ms, model, optimizer, 5, lambda step: float("nan") if step == 3 else 1.0)
    assert [(each["kind"], each["step"]) for each in told] == [("nonfinite", 3)]
    assert trend(capsys, tmp_path)[0] == 1


@pytest.mark.parametrize("fault", ["", "spike", "frozen"])
def test_a_planted_fault_ranks_first_and_a_healthy_run_is_silent(ms, tmp_path, capsys, fault):
    model, told = network(ms), []
    optimizer = ms.nn.SGD(model.trainable_params(), 0.01)
    backward = gradients_of(ms, model)
    with trainprobe.monitor(model, optimizer, tmp_path, on_alert=told.append):
        for step in range(14 if fault == "spike" else 36):
            gradients = list(backward(ms.Tensor(values(step, 20, 6))))
            if fault == "spike" and step == 8:
                gradients[2] = gradients[2] * 1000
            if fault == "frozen" and step >= 8:
                gradients[2] = gradients[2] * 0
            optimizer(tuple(gradients))
    code, found = trend(capsys, tmp_path)
    assert (code, bool(told)) == (bool(fault), bool(fault))
    if fault:
        first = found["incidents"][0]
        assert (first["kind"], first["step"], first["name"]) == (fault, 8, "3.weight")


@pytest.mark.parametrize(
    ("spoilt", "step"), [("1.moving_variance", 3), ("0.weight:exp_avg_sq", 5), ("", None)]
)
def test_running_statistics_and_optimizer_state_are_looked_at(ms, tmp_path, capsys, spoilt, step):
    model = ms.nn.SequentialCell(ms.nn.Dense(6, 4), ms.nn.BatchNorm1d(4)).set_train()
    optimizer = ms.nn.Adam(model.trainable_params(), 0.01)
    tensors = {"1.moving_variance": model[1].moving_variance}
    tensors["0.weight:exp_avg_sq"] = optimizer.moment2[0]
    with trainprobe.monitor(model, optimizer, tmp_path):
        for turn in range(6):
            if spoilt and turn == 3:
                tensors[spoilt].set_data(ms.ops.full_like(tensors[spoilt], float("inf")))
            optimizer(gradients_of(ms, model)(ms.Tensor(values(turn, 8, 6))))
    code, found = trend(capsys, tmp_path)
    assert code == bool(spoilt)
    if spoilt:
        assert (found["culprit"]["name"], found["culprit"]["step"]) == (spoilt, step)


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_higher_learning_rate_after_equal_steps(ms, tmp_path, capsys, is_scheduled):
    for name, later in ("a", 0.01), ("b", 0.0101):
        model = network(ms)
        rate = [0.01] * 4 + [later] * 2 if is_scheduled else 0.01
        optimizer = ms.nn.Momentum(model.trainable_params(), rate, 0.9)
        with trainprobe.monitor(model, optimizer, tmp_path / name):
            train(ms, model, optimizer, 4)
            if not is_scheduled:
                ms.ops.assign(optimizer.learning_rate, ms.Tensor(later, ms.float32))
            train(ms, model, optimizer, 2)
    code, found = trend(capsys, tmp_path / "a", tmp_path / "b")
    assert (code, found["culprit"]["step"]) == (1, 4)
    assert found["culprit"]["op"] == ("weight" if is_scheduled else "setting")


def test_micro_batches_add_up(ms, tmp_path):
    model, rows = network(ms), []
    optimizer = ms.nn.SGD(model.trainable_params(), 0.1)
    with trainprobe.monitor(model, optimizer, tmp_path, callback=rows.extend):
        parts = [gradients_of(ms, model)(ms.Tensor(values(n, 4, 6))) for n in range(3)]
        optimizer(tuple((a + b + c) / 2 for a, b, c in zip(*parts, strict=True)))
    norms = {row["kind"]: row["norm"] for row in rows if row["name"] == "0.weight"}
    assert norms["local_gradient"] == pytest.approx(2 * norms["gradient"])


@pytest.mark.parametrize("way", ["cell", "function"])
def test_an_overflow_under_a_scaler_is_no_alarm(ms, tmp_path, capsys, way):
    model, rows = network(ms), []
    optimizer = ms.nn.SGD(model.trainable_params(), 0.1)
    if way == "cell":
        update = ms.nn.DynamicLossScaleUpdateCell(1024, 2, 100)
        with_loss = ms.nn.WithLossCell(model, ms.nn.MSELoss())
        take_step = ms.nn.TrainOneStepWithLossScaleCell(with_loss, optimizer, update)
        # Its own ways to find an overflow have no CPU kernels.
        take_step.get_overflow_status = lambda _, grads: ~ms.amp.all_finite(grads)
    else:
        scaler = ms.amp.DynamicLossScaler(1024, 2, 100)

        def take_step(x, labels):
            def loss():
                return scaler.scale(ms.ops.mse_loss(model(x), labels))

            gradients = ms.grad(loss, None, optimizer.parameters)()
            if is_finite := ms.amp.all_finite(gradients):
                optimizer(scaler.unscale(gradients))
            scaler.adjust(is_finite)

    with trainprobe.monitor(None, optimizer, tmp_path, callback=rows.extend):
        for step in range(4):
            labels = values(step, 4, 3) * (1e37 if step == 1 else 1)
            take_step(ms.Tensor(values(step, 4, 6)), ms.Tensor(labels))
    rows = by_key(rows)
    local, given = (rows[3, kind, "0.weight", 0, ""] for kind in ("local_gradient", "gradient"))
    assert local["norm"] == pytest.approx(given["norm"])
    assert trend(capsys, tmp_path)[0] == 0


def test_a_compiled_step_never_passes(ms, tmp_path):
    model = network(ms)
    optimizer, gradients = ms.nn.SGD(model.trainable_params(), 0.1), gradients_of(ms, model)

    @ms.jit
    def take_step(x):
        return optimizer(gradients(x))

    monitor = trainprobe.monitor(model, optimizer, tmp_path, measures="default,activations")
    with pytest.warns(TrainprobeWarning, match="saw no optimizer step"), monitor:
        take_step(ms.Tensor(values(0, 4, 6)))
    assert main(["trend", str(tmp_path)]) != 0


SCRIPT = """
import sys
import mindspore as ms
import numpy as np

data = ms.dataset.NumpySlicesDataset((np.ones((3, 4, 6), "f"), np.ones((3, 4, 2), "f")))
network = ms.nn.SequentialCell(ms.nn.Dense(6, 2))
optimizer = ms.nn.Momentum(network.trainable_params(), 0.01, 0.9)
ms.Model(network, ms.nn.MSELoss(), optimizer).train(1, data)
assert sys.modules["torch"] is None
"""
WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from trainprobe.cli.main import main; "
    "sys.exit(main(sys.argv[1:]))"
)


def test_an_unedited_model_train_is_monitored_without_pytorch(ms, tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    arguments = "run", "-o", "run", "--monitor", "--csv-log", "--measures", "default,activations"
    command = sys.executable, "-c", WITHOUT_TORCH, *arguments, "train.py"
    subprocess.run(command, cwd=tmp_path, check=True)
    table = (tmp_path / "run" / "rank0.csv").read_text()
    assert all(name in table for name in ("0.weight", "0.output", "local_gradient", "update"))
    assert trend(capsys, tmp_path / "run")[0] == 0
