"""What outlives a step is a result of it, also where no later step is recorded."""

import contextlib
import copy
import signal
import sys

import pytest
import torch
from torch import nn

import trainprobe
from support.toy import assert_blames, assert_healthy, assert_inconclusive
from trainprobe.cli.main import main


def train(folder, after=None, steps=2, optimizer=torch.optim.Adam, bf16=False, **options):
    """`after` is called with the weights, the optimizer and an average, after each update."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    weights, updates = list(model.parameters()), optimizer(model.parameters(), 1e-2)
    average = [weight.detach().clone() for weight in weights]
    with trainprobe.record(model, folder, **options):
        for _ in range(steps):
            with torch.autocast("cpu", enabled=bf16):
                loss = model(torch.randn(12, 8)).float().square().mean()
            loss.backward()
            updates.step()
            updates.zero_grad()
            with torch.no_grad():
                after and after(weights, updates, average)
    return folder


def clip(weights, *_):
    for weight in weights:
        weight.data.clamp_(-0.1, 0.1)


def clip_through_numpy(weights, *_):
    weights[0].detach().numpy()[0] = 0.1


def rebind(weights, *_):
    weights[2].data = weights[2].data * 0.99


def clear_a_row(weights, *_):
    weights[0][3] = 0


def clear_momentum(weights, optimizer, _):
    optimizer.state[weights[0]]["exp_avg"].mul_(0.9)


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("after", [clip, clip_through_numpy, rebind, clear_a_row, clear_momentum])
def test_write_after_the_last_recorded_update(tmp_path, after, depth):
    plain = train(tmp_path / "a", steps=1, depth=depth)
    changed = train(tmp_path / "b", after, steps=1, depth=depth)
    assert not trainprobe.compare(plain, changed).passed
    assert not trainprobe.compare(changed, plain).passed
    assert_healthy(
        trainprobe.compare(changed, train(tmp_path / "c", after, 1, bf16=True, depth=depth))
    )


def test_clipping_is_placed_on_its_line(tmp_path):
    verdict = trainprobe.compare(train(tmp_path / "a"), train(tmp_path / "b", clip))
    assert_blames(verdict, "", "optimizer", "other code")
    assert "clamp_" in verdict.culprit.source


def test_model_that_is_freed_before_the_recording_closes(tmp_path):
    def script(after):
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        model(torch.ones(2, 8)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        after(list(model.parameters()))

    for name, after in ("a", len), ("b", clip):
        with trainprobe.record(None, tmp_path / name):
            script(after)
    assert_blames(trainprobe.compare(tmp_path / "a", tmp_path / "b"), "", "optimizer")


def averaging(style, decay):
    def after(weights, _, average):
        if style == "foreach":
            torch._foreach_lerp_(average, weights, 1 - decay)
        for index, weight in enumerate(weights if style != "foreach" else ()):
            if style == "in place":
                average[index].mul_(decay).add_(weight, alpha=1 - decay)
            elif style == "copied":
                average[index].copy_(decay * average[index] + (1 - decay) * weight)
            else:
                average[index] = decay * average[index] + (1 - decay) * weight

    return after


STYLES = ["in place", "foreach", "copied", "anew"]


@pytest.mark.parametrize("style", STYLES)
def test_moving_average(tmp_path, style):
    reference = train(tmp_path / "a", averaging("in place", 0.9))
    assert_healthy(
        trainprobe.compare(reference, train(tmp_path / "b", averaging(style, 0.9), bf16=True))
    )
    verdict = trainprobe.compare(reference, train(tmp_path / "c", averaging(style, 0.5)))
    assert_blames(verdict, "", "optimizer")
    verdict = trainprobe.compare(train(tmp_path / "d"), tmp_path / "b")
    assert_inconclusive(
        verdict, "only the suspect updates a persistent tensor that follows 0.weight"
    )


@pytest.mark.parametrize("style", STYLES)
def test_moving_average_that_turns_nan(tmp_path, style):
    verdict = trainprobe.find_nonfinite(train(tmp_path, averaging(style, torch.nan), steps=1))
    assert_blames(verdict, "", "optimizer", "nan")
    assert "follows 0.weight" in str(verdict)


def keeping(folder, update):
    """`update` gets a dictionary of tensors that last, the batch, the output and a gradient."""
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    kept = {"vector": torch.ones(4), "matrix": torch.ones(4, 4), "queue": torch.ones(24, 4)}
    with trainprobe.record(model, folder):
        for x in torch.randn(2, 8, 4):
            (y := model(x)).square().mean().backward()
            optimizer.step()
            update(kept, x, y.detach(), model.weight.grad)
    return folder


UPDATES = {
    "average of outputs": lambda k: (
        lambda kept, x, y, _: kept.update(vector=0.9 * kept["vector"] + 0.1 * (y * k).mean(0))
    ),
    "average of inputs": lambda k: lambda kept, x, *_: kept["vector"].lerp_((x * k).mean(0), 0.1),
    "sum of gradients": lambda k: lambda kept, x, y, g: kept["matrix"].add_(g * k),
    "queue": lambda k: lambda kept, x, y, _: kept["queue"][8:16].copy_(y * k),
}


@pytest.mark.parametrize("name", UPDATES)
def test_tensor_that_no_model_holds(tmp_path, name):
    a, same, b = (keeping(tmp_path / str(i), UPDATES[name](k)) for i, k in enumerate((1, 1, 2)))
    assert trainprobe.compare(a, same).status == "identical"
    assert_blames(trainprobe.compare(a, b), "", "optimizer")
    assert trainprobe.compare(a, keeping(tmp_path / "none", lambda *_: None)).passed


def test_snapshot_in_one_run_only(tmp_path):
    def snapshot(weights, _, kept):
        torch._foreach_copy_(kept, weights)

    assert_healthy(trainprobe.compare(train(tmp_path / "a"), train(tmp_path / "b", snapshot)))


def averaged_model(folder, copies_buffers, takes_snapshot=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    average, snapshot = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.record(model, folder):
        for _ in range(2):
            model(torch.randn(12, 8)).tanh().square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
                for kept, buffer in zip(average.buffers(), model.buffers(), strict=True):
                    copies_buffers and kept.copy_(buffer)
            takes_snapshot and snapshot.load_state_dict(model.state_dict())
    return folder


def test_moving_average_that_forgets_its_buffers(tmp_path):
    whole, forgetful = averaged_model(tmp_path / "a", True), averaged_model(tmp_path / "b", False)
    assert_inconclusive(trainprobe.compare(whole, forgetful), "follows 1.running_mean")
    for reference, copies in (whole, True), (forgetful, False):
        with_snapshot = averaged_model(tmp_path / str(copies), copies, takes_snapshot=True)
        assert trainprobe.compare(reference, with_snapshot).passed


def test_unseen_write_between_steps_in_bf16(tmp_path):
    def shrink_once(weights, optimizer, _):
        if optimizer.state[weights[0]]["step"] == 1:
            weights[0].detach().numpy()[:] *= 0.7

    suspect = train(tmp_path / "b", shrink_once, bf16=True)
    assert_blames(trainprobe.compare(train(tmp_path / "a"), suspect), "0", "parameter", step=1)


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("name", ["bias", "scale"])
def test_infinity_that_is_filled_in(tmp_path, name, depth):
    model = nn.Linear(4, 4)
    model.register_buffer("scale", torch.ones(4))
    with torch.no_grad(), trainprobe.record(model, tmp_path, depth=depth):
        model(torch.ones(4))
        model.bias.fill_(torch.inf) if name == "bias" else model.scale.div_(0)
    assert trainprobe.find_nonfinite(tmp_path).status == "nonfinite"


def test_logged_ratio_is_no_persistent_tensor(tmp_path):
    logged = []
    run = train(tmp_path, lambda w, _, old: logged.append((w[1] - old[1]) / (old[1] * 0) + 1))
    assert logged[0].isinf().any() and trainprobe.find_nonfinite(run).passed


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_infinite_optimizer_state(tmp_path, depth):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.record(model, tmp_path, depth=depth):
        (model(torch.ones(2, 8)).sum() * 1e25).backward()
        optimizer.step()
    verdict = trainprobe.find_nonfinite(tmp_path)
    assert model.weight.isfinite().all()
    assert_blames(verdict, "", "optimizer", "overflow")
    assert "weight.exp_avg_sq" in str(verdict)


def test_nan_written_into_a_weight_where_no_operator_sees_it(tmp_path):
    run = train(tmp_path, lambda w, *_: w[0].detach().numpy().fill(torch.nan), steps=1)
    assert_blames(trainprobe.find_nonfinite(run), "0", "optimizer")


def accumulating(folder, stop_at, stop):
    """Three steps of two micro-batches, with `stop` called at the point number `stop_at`."""
    torch.manual_seed(0)
    model, points = nn.Linear(8, 4), iter(range(100))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def point():
        next(points) == stop_at and stop()

    with contextlib.suppress(SystemExit), trainprobe.record(model, folder):
        for _ in range(3):
            for _ in range(2):
                loss = model(torch.randn(4, 8)).square().mean()
                point()
                loss.backward()
                point()
            optimizer.step()
            point()
            model.weight.data *= 0.9
            optimizer.zero_grad(set_to_none=False)
    return folder


@pytest.fixture
def preempt():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    yield lambda: signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


def test_run_that_stopped_early_is_inconclusive_at_any_point(tmp_path, preempt):
    whole = accumulating(tmp_path / "whole", -1, None)
    for name, stop, points in ("exit", sys.exit, range(5, 15)), ("signal", preempt, range(10, 15)):
        for point in points:
            stopped = accumulating(tmp_path / f"{name}{point}", point, stop)
            for pair in (whole, stopped), (stopped, whole):
                assert trainprobe.compare(*pair).status == "inconclusive", (name, point)


def merged(reference, suspect, capsys):
    """The exit code and report of the comparison that other layouts get."""
    code = main(["compare", str(reference), str(suspect), "--layout", "data=1"])
    return code, capsys.readouterr().out


def test_clipping_after_the_last_update_across_layouts(tmp_path, capsys):
    plain, clipped = train(tmp_path / "a", steps=1), train(tmp_path / "b", clip, steps=1)
    assert [merged(plain, each, capsys)[0] for each in (plain, clipped)] == [0, 1]


def test_buffer_across_layouts(tmp_path, capsys):
    class Averaging(nn.Linear):
        def forward(self, x):
            self.seen.lerp_(x.mean(0), self.rates[0])
            return super().forward(x)

    for rate in 0.1, 0.2:
        torch.manual_seed(0)
        model = Averaging(8, 4)
        model.register_buffer("seen", torch.zeros(8))
        model.rates = [rate]
        with trainprobe.record(model, tmp_path / str(rate)):
            model(torch.randn(4, 8)).sum().backward()
    assert merged(tmp_path / "0.1", tmp_path / "0.1", capsys)[0] == 0
    code, report = merged(tmp_path / "0.1", tmp_path / "0.2", capsys)
    assert code == 3 and "the buffer seen" in report


def test_live_comparison_that_ends_before_its_reference(tmp_path):
    reference = train(tmp_path / "a", steps=3)
    with pytest.warns(trainprobe.TrainprobeWarning, match="only the reference has step 2"):
        train(tmp_path / "b", against=reference)


@pytest.mark.parametrize("within", [False, True])
def test_stop_before_or_within_the_second_optimizers_step(tmp_path, within):
    def interrupt(*_):
        raise KeyboardInterrupt

    for name in "ab":
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        first, second = (torch.optim.SGD(each.parameters(), 0.1) for each in model)
        with trainprobe.record(model, tmp_path / name), contextlib.suppress(KeyboardInterrupt):
            for step in range(2):
                model(torch.ones(4)).sum().backward()
                first.step()
                if step and name == "b":
                    second.register_step_pre_hook(interrupt) if within else interrupt()
                second.step()
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "inconclusive"
