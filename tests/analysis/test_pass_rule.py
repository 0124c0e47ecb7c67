"""A pass rests on the results of each step, whatever excuses the calls between them."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

import trainprobe
from support.toy import (
    WIDTH,
    Toy,
    assert_blames,
    assert_healthy,
    assert_inconclusive,
    compare,
    rewrite,
    train,
)
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array


def test_verdict_has_no_truth_value(tmp_path):
    runs = train(tmp_path / "a"), train(tmp_path / "b", data=lambda step, x: x + step)
    short = train(tmp_path / "c", steps_recorded=0)
    verdicts = [trainprobe.compare(runs[0], other) for other in (*runs, short)]
    assert [verdict.passed for verdict in verdicts] == [True, False, False]
    with pytest.raises(TypeError, match=r"verdict\.passed"):
        bool(verdicts[1])


@pytest.mark.filterwarnings("ignore:.*matched nothing")
@pytest.mark.parametrize(
    "selection",
    [{"tokens": 5}, {"scope": ["encoder", "decoder"]}, {"modules": "head,typo"}],
    ids=str,
)
def test_selection_that_matched_nothing(tmp_path, selection):
    assert_inconclusive(compare(tmp_path, {}, **selection), "matched nothing")
    assert trainprobe.find_nonfinite(tmp_path / "suspect").status == "inconclusive"


def test_weights_alone_are_no_result(tmp_path):
    assert_inconclusive(compare(tmp_path, {}, phases="parameter"), "no computed values")


class Sampler(nn.Module):
    """Reads the token that its own first call has chosen, among near ties."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, WIDTH), nn.Linear(WIDTH, 64)
        self.head.weight.data *= 0.01
        self.head.bias.data.fill_(1.0)

    def forward(self, tokens):
        return self.head(self.embed(tokens))


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_token_that_rounding_changed_ends_the_comparison(tmp_path, depth):
    for name in "ab":
        torch.manual_seed(0)
        model = Sampler()
        autocast = torch.autocast("cpu", enabled=name == "b")
        with trainprobe.record(model, tmp_path / name, depth=depth), autocast:
            model(model(torch.arange(64)).argmax(-1)).float().logsumexp(-1).mean().backward()
    verdict = trainprobe.compare(tmp_path / "a", tmp_path / "b")
    assert_inconclusive(verdict, "the runs no longer do the same work")


def test_other_batches_while_the_global_generator_differs(tmp_path):
    for seed, sets_epoch in enumerate((True, False)):
        torch.manual_seed(0)
        model, data = Sampler(), torch.randint(64, (8, 6))
        optimizer, sampler = (
            torch.optim.SGD(model.parameters(), 0.1),
            DistributedSampler(data, 1, 0),
        )
        torch.manual_seed(seed)
        with trainprobe.record(model, tmp_path / str(seed)):
            for epoch in range(2):
                sampler.set_epoch(epoch * sets_epoch)
                for batch in DataLoader(data, 4, sampler=sampler):
                    model(batch).square().mean().backward()
                    optimizer.step()
    assert_blames(trainprobe.compare(tmp_path / "0", tmp_path / "1"), "", "input", step=2)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def dividing(factor, rewritten):
    """A divisor that may be zero leaves no bound, and here each run spells it differently."""

    def forward(self, x):
        hidden = self.up(x)
        if rewritten:
            hidden = ScaledGradient.apply(hidden, factor)
            return x + self.down(hidden * (hidden.abs() + 1e-3).reciprocal() + hidden)
        return x + self.down(hidden / (hidden.abs() + 1e-3) + hidden)

    return lambda model: rewrite(model.blocks[1], forward)


@pytest.mark.parametrize("factor", [1.0, -1.0, 3.0, 1.3])
def test_gradient_behind_calls_that_no_rule_bounds(tmp_path, factor):
    verdict = compare(tmp_path, {"change": dividing(factor, True)}, {"change": dividing(1, False)})
    assert verdict.passed == (factor == 1), verdict


def heads(x):
    return x.view(1, -1, 2, WIDTH // 2).transpose(1, 2)


@pytest.fixture(scope="module")
def fused_attention():
    """A vendor's kernel, whose backward multiplies one of its three results by `fault`."""
    fault = [1.0, 1.0, 1.0]

    @torch.library.custom_op("pass_rule::attention", mutates_args=())
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v).contiguous()

    @torch.library.custom_op("pass_rule::attention_backward", mutates_args=())
    def backward(
        grad_out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> list[torch.Tensor]:
        g, q, k, v = (each.float() for each in (grad_out, q, k, v))
        p, through = (q @ k.mT / 4).softmax(-1), g @ v.mT
        scores = p * (through - (through * p).sum(-1, keepdim=True)) / 4
        found = scores @ k, scores.mT @ q, p.mT @ g
        return [(each * f).to(grad_out.dtype) for each, f in zip(found, fault, strict=True)]

    attention.register_autograd(
        lambda context, gradient: tuple(backward(gradient, *context.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return attention, fault


@pytest.mark.parametrize("factors", [(1, 1, 1), (-1, 1, 1), (1, 3, 1), (1, 1, -1)], ids=str)
def test_fused_attention_with_a_wrong_backward_in_bf16(tmp_path, fused_attention, factors):
    kernel, fault = fused_attention
    fault[:] = factors

    class Attention(nn.Module):
        def __init__(self, attend):
            super().__init__()
            self.attend = attend
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x):
            out = self.attend(*(heads(each(x)) for each in (self.q, self.k, self.v)))
            return x + out.transpose(1, 2).reshape(x.shape)

    def using(attend):
        return {"change": lambda model: model.blocks.__setitem__(1, Attention(attend))}

    verdict = compare(
        tmp_path, using(kernel), using(F.scaled_dot_product_attention), precision="bf16"
    )
    if factors == (1, 1, 1):
        assert_healthy(verdict)
    else:
        assert verdict.culprit.module.startswith("blocks.1"), verdict
        assert verdict.culprit.phase == "backward"


def inference(folder, forward, x=None, dtype=torch.float32):
    torch.manual_seed(0)
    model = Toy(1).to(dtype)
    rewrite(model, lambda self, x: forward(self.head(self.embed(x))))
    with torch.no_grad(), trainprobe.record(model, folder):
        model((torch.randn(6, 8) if x is None else x).to(dtype))
    return folder


def test_outputs_as_low_as_mask_fills(tmp_path):
    runs = [inference(tmp_path / str(k), lambda y, k=k: (y.abs() + 1) * -k) for k in (1e9, 3e9)]
    verdict = trainprobe.compare(*runs)
    assert_blames(verdict, "", "forward", "setting")
    assert "-3e+09 here and -1e+09" in verdict.culprit.reason


def test_infinite_output_against_a_finite_fill(tmp_path):
    runs = [
        inference(tmp_path / str(i), lambda y, fill=fill: y.masked_fill(y < 0, fill))
        for i, fill in enumerate((-65500.0, -torch.inf))
    ]
    assert_blames(trainprobe.compare(*runs), "", "forward", "setting")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_outputs_masked_with_the_lowest_value_of_each_dtype(tmp_path, dtype):
    def masked(y):
        return y.masked_fill(torch.arange(5) > 2, torch.finfo(y.dtype).min).float()

    runs = inference(tmp_path / "a", masked), inference(tmp_path / "b", masked, dtype=dtype)
    assert_healthy(trainprobe.compare(*runs))


@pytest.mark.parametrize("wrap", [lambda y: torch.distributions.Normal(y, 1), torch.Tensor.tolist])
def test_model_that_returns_no_plain_tensor(tmp_path, wrap):
    runs = [inference(tmp_path / str(k), lambda y, k=k: wrap(y * k)) for k in (0.5, 0.51)]
    assert not trainprobe.compare(*runs).passed
    assert trainprobe.compare(runs[0], runs[0]).passed


def test_runs_that_differ_and_end_in_nan(tmp_path):
    runs = [
        inference(tmp_path / name, lambda y: y * torch.nan, dtype=dtype)
        for name, dtype in (("a", torch.float32), ("b", torch.bfloat16))
    ]
    assert_inconclusive(trainprobe.compare(*runs), "all NaN in both runs")


def test_loss_that_cancels_to_nothing(tmp_path):
    def policy_loss(logits, labels):
        chances = logits.float().log_softmax(-1)[:, 0]
        advantages = chances.detach() - chances.detach().mean()
        return -(advantages * (chances - chances.detach()).exp()).mean()

    assert_healthy(compare(tmp_path, {"precision": "amp-bf16"}, loss=policy_loss))


def test_gradients_that_overflow_in_every_step(tmp_path):
    scaler = torch.amp.GradScaler("cpu", 2.0**40)

    def backward(loss, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    verdict = compare(tmp_path, {"precision": "amp-fp16", "backward": backward})
    assert_inconclusive(verdict, "overflowed under the gradient scaler in every step")


@pytest.mark.parametrize("rate", [0.1, 0.3, -0.1, "none for one"])
def test_update_by_hand_where_no_operator_is_recorded(tmp_path, rate):
    for name, lr in ("a", 0.1), ("b", rate):
        torch.manual_seed(0)
        model = Toy()
        with trainprobe.record(model, tmp_path / name, depth="modules") as run:
            with torch.autocast("cpu", enabled=name == "b"):
                loss = model(torch.randn(24, 8)).float().square().mean()
            loss.backward()
            for weight in model.parameters():
                if lr != "none for one":
                    weight.data -= lr * weight.grad
                elif weight is not model.head.bias:
                    weight.data -= 0.1 * weight.grad
            run.step()
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").passed == (rate == 0.1)


@pytest.mark.filterwarnings("ignore:.*another thread")
def test_model_that_also_ran_on_another_thread(tmp_path):
    model = Toy(1)
    with trainprobe.record(model, tmp_path):
        model(torch.ones(2, 8))
        thread = threading.Thread(target=model, args=(torch.full((2, 8), torch.nan),))
        thread.start()
        thread.join()
    assert_inconclusive(trainprobe.compare(tmp_path, tmp_path), "another thread")
    assert not trainprobe.find_nonfinite(tmp_path).passed


@pytest.mark.parametrize("factor", [1, -1])
def test_gradient_of_a_fused_weight(tmp_path, factor):
    class Gated(nn.Module):
        def __init__(self, is_fused):
            super().__init__()
            whole = torch.randn(2 * WIDTH, WIDTH) / WIDTH
            parts = {"both": whole} if is_fused else {"gate": whole[:WIDTH], "up": whole[WIDTH:]}
            for name, part in parts.items():
                self.register_parameter(name, nn.Parameter(part.clone()))
            if is_fused:
                self.both.register_hook(lambda gradient: gradient * factor)

        def forward(self, x):
            gate, up = F.linear(x, torch.cat(list(self.parameters()))).chunk(2, -1)
            return x + gate.sigmoid() * up

    def using(is_fused):
        return {"change": lambda model: model.blocks.__setitem__(1, Gated(is_fused))}

    verdict = compare(tmp_path, using(True), using(False), steps=1, depth="modules")
    assert verdict.passed == (factor == 1), verdict


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_mask_from_a_comparison_of_constants_is_no_choice(tmp_path, is_causal, precision):
    def by_hand(self, x):
        q = heads(self.norm(x)) / 2
        scores = (q @ q.mT / 4).masked_fill(torch.ones(24, 24).triu(1) > 0, -torch.inf)
        return x + (scores.softmax(-1) @ q).transpose(1, 2).reshape(x.shape) / 4

    def fused(self, x):
        q = heads(self.norm(x)) / 2
        out = F.scaled_dot_product_attention(q, q, q, is_causal=is_causal)
        return x + out.transpose(1, 2).reshape(x.shape) / 4

    reference, suspect = (
        {"change": lambda m, f=f: rewrite(m.blocks[1], f)} for f in (by_hand, fused)
    )
    verdict = compare(tmp_path, {**suspect, "precision": precision}, reference)
    assert verdict.passed == is_causal, verdict


@pytest.mark.parametrize("carry", ["kept", "dropped", "swapped"])
def test_recurrent_state_in_bf16(tmp_path, carry):
    for name, dtype in ("a", torch.float32), ("b", torch.bfloat16):
        torch.manual_seed(0)
        model, state = nn.LSTM(16, 32).to(dtype), None
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with trainprobe.record(model, tmp_path / name):
            for x in torch.randn(2, 16, 8, 16).to(dtype):
                y, state = model(x, state)
                y.float().square().mean().backward()
                optimizer.step()
                state = tuple(each.detach() for each in state)
                if name == "b":
                    state = {"kept": state, "dropped": None, "swapped": state[::-1]}[carry]
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").passed == (carry == "kept")


def test_one_backward_pass_or_one_for_each_micro_batch(tmp_path):
    for name in "ab":
        torch.manual_seed(0)
        model, batches = Toy(1), torch.randn(2, 4, 8)
        with trainprobe.record(model, tmp_path / name):
            losses = (model(x).square().mean() for x in batches)
            for loss in losses if name == "a" else [sum(losses)]:
                loss.backward()
    assert_healthy(trainprobe.compare(tmp_path / "a", tmp_path / "b"))


def test_evaluation_after_training_keeps_gradients_that_are_noise(tmp_path):
    for name in "ab":
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)), torch.randn(24, 8)
        with trainprobe.record(model, tmp_path / name):
            with torch.autocast("cpu", enabled=name == "b"):
                loss = (model(x).float() * x[:, :1]).tanh().mean()
            loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            with torch.no_grad():
                model.eval()(x)
    assert_healthy(trainprobe.compare(tmp_path / "a", tmp_path / "b"))


def test_spectral_norm_under_autocast(tmp_path):
    def normed(model):
        nn.utils.parametrizations.spectral_norm(model.embed)

    assert_healthy(
        compare(tmp_path, {"precision": "amp-bf16"}, build=lambda: Toy(0), change=normed)
    )


def test_two_flipped_updates_that_cancel_in_a_weights_sketch(tmp_path):
    def sketch(place):
        return decode(fingerprint_array(torch.eye(256)[place].numpy())).sketch

    twin = next(place for place in range(1, 256) if not (sketch(0) + sketch(place)).any())

    def record(folder, noise):
        def with_noise(gradient):
            return gradient.flatten().index_fill(0, torch.tensor([0, twin]), noise).view(16, 16)

        torch.manual_seed(0)
        model = nn.Linear(16, 16)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-30)
        with trainprobe.record(model, folder):
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.randn(8, 16)).square().mean().backward()
                with torch._C._DisableTorchDispatch():
                    model.weight.grad.data.copy_(with_noise(model.weight.grad) * (1 + noise * 100))
                optimizer.step()
        return folder

    assert_healthy(trainprobe.compare(record(tmp_path / "a", 1e-9), record(tmp_path / "b", -1e-9)))
