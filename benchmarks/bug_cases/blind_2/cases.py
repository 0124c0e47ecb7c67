"""Pairs of tiny CPU training runs: 20 re-enacted public bugs and 10 healthy rewrites."""

import copy
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pairs import CASES as CASES
from pairs import Built, Setup, backend, benign, broken_kernels, faulty, widen
from torch import Tensor, nn

VOCAB, DIM, HIDDEN, HEADS, HEAD_DIM, IGNORED = 72, 32, 48, 2, 16, -100


def text(batch: int = 4, length: int = 16) -> tuple[Tensor, Tensor]:
    words = torch.randint(VOCAB, (batch, length + 1))
    return words[:, :-1].clone(), words[:, 1:].clone()


def perceptron(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, outputs))


def gradients(model: nn.Module, setup: Setup, batch: tuple, scale: float = 1.0) -> Tensor:
    """Clears the gradients, and runs forward and backward. Every model returns its loss."""
    model.zero_grad()
    with backend(setup):
        with setup.autocast():
            loss = model(*batch)
        (loss if scale == 1 else loss * scale).backward()
    return loss.detach()


def plain_loop(model: nn.Module, setup: Setup, batches: list, optimizer) -> Built:
    def step():
        for batch in batches:
            loss = gradients(model, setup, batch)
            optimizer.step()
        return loss

    return model, step


# --- Optimizers -----------------------------------------------------------------------


class MasterWeights:
    """Adam on wide copies of the weights, which are copied back after each update."""

    def __init__(self, model: nn.Module):
        self.weights = list(model.parameters())
        self.masters = [widen(p.detach()).clone() for p in self.weights]
        self.inner = torch.optim.Adam(self.masters, lr=4e-3)

    @torch.no_grad()
    def refresh(self):
        for master, p in zip(self.masters, self.weights, strict=True):
            master.copy_(p)

    @torch.no_grad()
    def step(self):
        for master, p in zip(self.masters, self.weights, strict=True):
            master.grad = widen(p.grad)
        self.inner.step()
        for master, p in zip(self.masters, self.weights, strict=True):
            p.copy_(master)  # FAULT:masters_predate_load


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, setup: Setup):
        super().__init__(parameters, {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.05})
        self.coupled = "lion_decay_coupled" in setup

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        first, second = group["betas"]
        for p in group["params"]:
            state, grad = self.state[p], p.grad
            if not state:
                state["mean"] = torch.zeros_like(p)
            if self.coupled:
                grad = grad.add(p, alpha=group["weight_decay"])  # FAULT:lion_decay_coupled
            else:
                p.mul_(1 - group["lr"] * group["weight_decay"])
            p.sub_(state["mean"].lerp(grad, 1 - first).sign(), alpha=group["lr"])
            state["mean"].lerp_(grad, 1 - second)


class Muon(torch.optim.Optimizer):
    """Momentum SGD whose matrix updates are made roughly orthogonal."""

    def __init__(self, parameters, setup: Setup):
        super().__init__(parameters, {"lr": 0.02, "momentum": 0.9})
        self.small_gram = "muon_small_gram" in setup

    def orthogonal(self, x):
        a, b, c = 3.4445, -4.775, 2.0315
        turned = self.small_gram and x.shape[0] > x.shape[1]
        x = (x.T if turned else x) / (x.norm() + 1e-7)
        for _ in range(4):
            gram = x @ x.T
            if self.small_gram:
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            else:
                once = gram @ x
                x = a * x + b * once + c * (gram @ once)
        return x.T if turned else x

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            if not state:
                state["velocity"] = torch.zeros_like(p)
            move = state["velocity"].mul_(group["momentum"]).add_(p.grad)
            p.sub_(self.orthogonal(move) if p.ndim == 2 else move, alpha=group["lr"])


class TrustRatio:
    """Wraps an optimizer, and caps each gradient at a share of its weight's norm."""

    def __init__(self, inner: torch.optim.Optimizer, setup: Setup):
        self.inner, self.param_groups = inner, inner.param_groups
        self.relinks = "schedule_cut_off" not in setup

    def load_state_dict(self, state: dict):
        self.inner.load_state_dict(state)  # FAULT:schedule_cut_off
        if self.relinks:
            self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.mul_((0.1 * p.norm() / (p.grad.norm() + 1e-8)).clamp(max=1))
        self.inner.step()


# --- A two-block decoder --------------------------------------------------------------


class FusedNorm(torch.autograd.Function):
    """RMSNorm that can store its input's gradient in the buffer of its output's."""

    @staticmethod
    def forward(ctx, x, weight, in_place, trains_gain):
        inverse = torch.rsqrt(widen(x).square().mean(-1, keepdim=True) + 1e-5)
        unit = widen(x) * inverse
        ctx.save_for_backward(unit, inverse, weight)
        ctx.in_place, ctx.trains_gain = in_place, trains_gain
        return unit.to(x.dtype) * weight

    @staticmethod
    def backward(ctx, grad):
        unit, inverse, weight = ctx.saved_tensors
        grad_weight = None  # FAULT:gain_without_gradient
        if ctx.trains_gain:
            grad_weight = (widen(grad) * unit).sum((0, 1)).to(weight.dtype)
        pulled = widen(grad) * widen(weight)
        grad_x = inverse * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
        if ctx.in_place:
            grad_x = grad.copy_(grad_x)  # FAULT:residual_gradient_overwritten
        return grad_x.to(grad.dtype), grad_weight, None, None


class RMSNorm(nn.Module):
    def __init__(self, setup: Setup, in_place: bool = True):
        super().__init__()
        self.fused, self.centred = "fused_norm" in setup, "zero_centred_gain" in setup
        self.in_place, self.trains_gain = in_place, "gain_without_gradient" not in setup
        self.weight = nn.Parameter(torch.zeros(DIM) if self.centred else torch.ones(DIM))

    def forward(self, x):
        if self.fused:
            return FusedNorm.apply(x, self.weight, self.in_place, self.trains_gain)
        unit = widen(x) * torch.rsqrt(widen(x).square().mean(-1, keepdim=True) + 1e-5)
        if self.centred:
            return (unit * (1 + widen(self.weight))).to(x.dtype)
        return unit.to(x.dtype) * self.weight


class Rotary(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.restarts = "shard_positions_restart" in setup

    def forward(self, length: int, start: int):
        start = 0 if self.restarts else start  # FAULT:shard_positions_restart
        speeds = 1000.0 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        return torch.arange(start, start + length)[:, None] * speeds


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (left, right), cos, sin = widen(x).chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)


class GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [x.new_zeros(x.shape) for _ in range(2)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 2)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(2, 2)[dist.get_rank()]


class Attention(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.setup = setup
        self.qkv, self.out = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)

    def forward(self, x, angles, mask):
        time_first = "sequence_first" in self.setup
        order = (2, 1, 3, 0, 4) if time_first else (2, 0, 3, 1, 4)
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(order)
        q, k = rotate(q, angles), rotate(k, angles)
        if "split_context" in self.setup:
            k, v = GatherSequence.apply(k), GatherSequence.apply(v)
        if "boolean_mask_added" not in self.setup:
            mask = torch.where(mask, 0.0, -math.inf)
        scores = widen(q @ k.mT) / HEAD_DIM**0.5 + mask  # FAULT:boolean_mask_added
        mixed = scores.softmax(-1).to(v.dtype) @ v
        return self.out(mixed.permute((2, 0, 1, 3) if time_first else (0, 2, 1, 3)).flatten(2))


class RoutedExperts(nn.ModuleList):
    in_place = False

    def forward(self, x, weights, chosen):
        total = torch.zeros_like(x)
        for number, expert in enumerate(self):
            rows, slot = torch.where(chosen == number)
            total.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])
        return x.copy_(total) if self.in_place else total


class Mixture(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.router, self.shared = nn.Linear(DIM, 4, bias=False), perceptron(DIM, DIM)
        self.experts = RoutedExperts(perceptron(DIM, DIM) for _ in range(4))
        self.experts.in_place = "experts_in_place" in setup
        self.shared_first = self.experts.in_place and "shared_expert_too_late" not in setup

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        if self.shared_first:
            return (self.shared(rows) + self.experts(rows, weights, chosen)).view_as(x)
        routed = self.experts(rows, weights, chosen)
        return (self.shared(rows) + routed).view_as(x)  # FAULT:shared_expert_too_late


class Block(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.norm1, self.attn, self.norm2 = RMSNorm(setup), Attention(setup), RMSNorm(setup)
        self.mlp = Mixture(setup) if "mixture" in setup else perceptron(DIM, DIM)
        self.post = None
        if "post_norm" in setup:
            self.post = RMSNorm(setup, in_place="residual_gradient_overwritten" in setup)

    def forward(self, x, angles, mask):
        x = x + self.attn(self.norm1(x), angles, mask)
        branch = self.mlp(self.norm2(x))
        return x + (branch if self.post is None else self.post(branch))


@torch.library.custom_op("kernelcases::token_losses", mutates_args=())
def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


@torch.library.custom_op("kernelcases::token_losses_backward", mutates_args=())
def token_losses_backward(grad: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    factor = grad[0] if "token_weights_ignored" in broken_kernels else grad[:, None]
    return (logits.softmax(-1) - F.one_hot(labels, VOCAB)) * factor


def _token_losses_backward(ctx, grad):
    return token_losses_backward(grad, *ctx.saved_tensors), None  # FAULT:token_weights_ignored


token_losses.register_autograd(
    _token_losses_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Criterion(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.weighted = "weighted_tokens" in setup

    def forward(self, logits, labels):
        logits, labels = widen(logits).flatten(0, -2), labels.flatten()
        if not self.weighted:
            return F.cross_entropy(logits, labels, ignore_index=IGNORED)
        weights = 1 + labels / VOCAB  # rarer words count more
        return (token_losses(logits, labels) * weights).sum() / weights.sum()


class Decoder(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.setup, self.embed, self.rotary = setup, nn.Embedding(VOCAB, DIM), Rotary(setup)
        self.blocks = nn.ModuleList(Block(setup) for _ in range(2))
        self.norm, self.head = RMSNorm(setup), nn.Linear(DIM, VOCAB, bias=False)
        self.criterion = Criterion(setup)
        if "padded_vocabulary" in setup:
            for layer in (self.embed, self.head):
                layer.weight = nn.Parameter(F.pad(layer.weight.detach(), (0, 0, 0, 128 - VOCAB)))
            self.embed.num_embeddings = self.head.out_features = 128

    def forward(self, tokens, labels):
        length, split = tokens.shape[1], "split_context" in self.setup
        start, keys = (dist.get_rank() * length, 2 * length) if split else (0, length)
        mask = torch.ones(length, keys, dtype=torch.bool).tril(start)
        x, angles = self.embed(tokens), self.rotary(length, start)
        if "sequence_first" in self.setup:
            x, labels = x.transpose(0, 1).contiguous(), labels.T
        for block in self.blocks:
            x = block(x, angles, mask)
        x = self.norm(x)
        if "scored_rows_only" in self.setup:
            scored = labels != IGNORED
            x, labels = x[scored], labels[scored]
        logits = self.head(x)
        if "padded_vocabulary" in self.setup:
            logits = logits[..., :VOCAB]
        return self.criterion(logits, labels)


def one_pass(setup: Setup) -> Built:
    model, batch = Decoder(setup).to(setup.dtype), text()
    return model, lambda: gradients(model, setup, batch)


def language(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), [text() for _ in range(3)]
    if "prompts" in setup:
        for _, labels in batches:
            labels[torch.arange(16) < torch.randint(3, 12, (4, 1))] = IGNORED
    return plain_loop(model, setup, batches, torch.optim.AdamW(model.parameters(), lr=1e-3))


def fine_tuning(setup: Setup) -> Built:
    model, pretrained = Decoder(setup).to(setup.dtype), Decoder(setup).state_dict()
    optimizer = MasterWeights(model)
    model.load_state_dict(pretrained)
    if "masters_predate_load" not in setup:
        optimizer.refresh()
    return plain_loop(model, setup, [text() for _ in range(3)], optimizer)


def scoring(setup: Setup) -> Built:
    model, batch = Decoder(setup).to(setup.dtype).eval(), text()

    @torch.no_grad()
    def step():
        with setup.autocast():
            return model(*batch)

    return model, step


# --- An image classifier --------------------------------------------------------------


class Int8Activations(nn.Module):
    """Rounds each feature map to int8, and lets gradients pass straight through."""

    def __init__(self, setup: Setup):
        super().__init__()
        self.clamps = "int8_wraps_round" not in setup

    def forward(self, x):
        values = x.detach()
        scale = values.abs().amax((2, 3), keepdim=True) / 127.5
        levels = (values / scale).round().to(torch.int32)
        if self.clamps:
            levels = levels.clamp(-128, 127)
        stored = levels.to(torch.int8)  # FAULT:int8_wraps_round
        return x + (stored * scale - values)


class ConvNet(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.channels_last = "channels_last" in setup
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.quantiser = Int8Activations(setup) if "int8" in setup else nn.Identity()
        self.depthwise = nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8)
        self.pointwise, self.head = nn.Conv2d(8, 12, 1), nn.Linear(12 * 6 * 6, 5)
        if self.channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x, labels):
        if self.channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        x = self.quantiser(F.silu(self.norm(self.stem(x))))
        x = F.silu(self.pointwise(self.depthwise(x)))
        return F.cross_entropy(widen(self.head(x.flatten(1))), labels)


def pictures(setup: Setup, count: int) -> list:
    return [
        (torch.randn(8, 3, 12, 12).to(setup.dtype), torch.randint(5, (8,))) for _ in range(count)
    ]


def images(setup: Setup) -> Built:
    model = ConvNet(setup).to(setup.dtype)
    if "lion" in setup:
        optimizer = Lion(model.parameters(), setup)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return plain_loop(model, setup, pictures(setup, 3), optimizer)


def loss_scaled(setup: Setup) -> Built:
    model, batches = ConvNet(setup).to(setup.dtype), pictures(setup, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step():
        scale = 256.0 if "scaler" in setup else 1.0
        for number, batch in enumerate(batches):
            loss, used = gradients(model, setup, batch, scale), scale
            if "scaler" in setup:
                if not all(p.grad.isfinite().all() for p in model.parameters()):
                    scale /= 2
                    continue
                if number % 3 == 2:
                    scale *= 2
                divisor = scale if "scale_grows_early" in setup else used
                for p in model.parameters():
                    p.grad.div_(divisor)  # FAULT:scale_grows_early
            optimizer.step()
        return loss

    return model, step


# --- A recurrent language model -------------------------------------------------------


class UnrolledGRU(nn.GRU):
    """Projects all inputs at once, and loops only over the state."""

    def forward(self, x):
        state, states = x.new_zeros(len(x), self.hidden_size), []
        for fed in F.linear(x, self.weight_ih_l0, self.bias_ih_l0).unbind(1):
            kept = F.linear(state, self.weight_hh_l0, self.bias_hh_l0)
            reset, update = (fed[:, : 2 * DIM] + kept[:, : 2 * DIM]).sigmoid().chunk(2, -1)
            fresh = torch.addcmul(fed[:, 2 * DIM :], reset, kept[:, 2 * DIM :]).tanh()
            state = (1 - update) * fresh + update * state
            states.append(state)
        return torch.stack(states, 1), state[None]


class InputGradientOnly(torch.autograd.Function):
    """A matmul that puts off its weight's gradient, and keeps what that will need."""

    @staticmethod
    def forward(ctx, x, weight, pending):
        ctx.save_for_backward(x, weight)
        ctx.pending = pending
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        ctx.pending.append((grad.flatten(0, 1), x.flatten(0, 1).to(grad.dtype)))
        return (grad @ weight.to(grad.dtype)).to(x.dtype), torch.zeros_like(weight), None


class DeferredLinear(nn.Linear):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.pending = []

    def forward(self, x):
        return InputGradientOnly.apply(x, self.weight, self.pending)

    @torch.no_grad()
    def finish(self):
        while self.pending:
            grad, x = self.pending.pop()
            self.weight.grad.add_(grad.T @ x)


class Recurrent(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        core = UnrolledGRU if "gru_unrolled" in setup else nn.GRU
        head = DeferredLinear if "deferred_head" in setup else nn.Linear
        self.embed, self.core = nn.Embedding(VOCAB, DIM), core(DIM, DIM, batch_first=True)
        self.head, self.criterion = head(DIM, VOCAB, bias=False), Criterion(setup)

    def forward(self, tokens, labels):
        states, _ = self.core(self.embed(tokens))
        return self.criterion(self.head(states), labels)


def recurrent(setup: Setup) -> Built:
    model = Recurrent(setup).to(setup.dtype)
    if "muon" in setup:
        optimizer = Muon(model.parameters(), setup)
    else:
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01, eps=1e-6)
    return plain_loop(model, setup, [text(4, 8) for _ in range(3)], optimizer)


def clipped(setup: Setup) -> Built:
    model, batches = Recurrent(setup).to(setup.dtype), [text(4, 8) for _ in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    bound = torch.maximum if "clipping_amplifies" in setup else torch.minimum

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch)
            total = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            factor = bound(1 / (total + 1e-6), torch.ones(()))  # FAULT:clipping_amplifies
            for p in model.parameters():
                p.grad.mul_(factor)
            optimizer.step()
        return loss

    return model, step


def resumed_schedule(setup: Setup) -> Built:
    model, batches = Recurrent(setup).to(setup.dtype), [text(4, 8) for _ in range(4)]
    optimizer = TrustRatio(torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9), setup)

    def step():
        for number, batch in enumerate(batches):
            if number == 2 and "resumed" in setup:
                optimizer.load_state_dict(copy.deepcopy(optimizer.inner.state_dict()))
            optimizer.param_groups[0]["lr"] = 0.3 * 0.9**number
            loss = gradients(model, setup, batch)
            optimizer.step()
        return loss

    return model, step


# --- A diffusion model with averaged weights ------------------------------------------


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.time = nn.Conv2d(2, 8, 3, padding=1), nn.Linear(1, 16)
        self.middle, self.out = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 2, 1)

    def forward(self, x, times):
        gain, shift = self.time(times[:, None])[..., None, None].chunk(2, 1)
        x = F.silu(self.stem(x) * (1 + gain) + shift)
        return self.out(x + F.silu(self.middle(x)))


class Noiser(nn.Module):
    def forward(self, clean):
        times = torch.rand(len(clean)).to(clean.dtype)
        noise = torch.randn(clean.shape).to(clean.dtype)
        angle = times[:, None, None, None] * (math.pi / 2)
        return angle.cos() * clean + angle.sin() * noise, times, noise


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.noiser, self.net = Noiser(), Denoiser()
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, clean):
        noisy, times, noise = self.noiser(clean)
        return F.mse_loss(widen(self.net(noisy, times)), noise)


class Averager:
    """Keeps a moving average of the weights, whose decay warms up to a limit."""

    def __init__(self, model: Diffusion, setup: Setup):
        self.averages, self.weights = list(model.ema.parameters()), list(model.net.parameters())
        self.setup, self.limit, self.count = setup, 0.999, 0

    @torch.no_grad()
    def update(self):
        self.count += 1
        share = 1 - min(self.limit, (1 + self.count) / (4 + self.count))
        if "ema_limit_overwritten" in self.setup:
            self.limit = share  # FAULT:ema_limit_overwritten
        if "ema_foreach" in self.setup:
            torch._foreach_lerp_(self.averages, self.weights, share)
            return
        for average, p in zip(self.averages, self.weights, strict=True):
            average.mul_(1 - share).add_(p, alpha=share)


def diffusion(setup: Setup) -> Built:
    model = Diffusion().to(setup.dtype)
    batches = [(torch.randn(6, 2, 8, 8).to(setup.dtype),) for _ in range(4)]
    optimizer = torch.optim.AdamW(model.net.parameters(), lr=3e-3)
    averager = Averager(model, setup)

    @torch.no_grad()
    def preview():
        if "preview_reseeds" in setup:
            generator = torch.manual_seed(7)  # FAULT:preview_reseeds
        else:
            generator = torch.Generator().manual_seed(7)
        start = torch.randn(2, 2, 8, 8, generator=generator).to(setup.dtype)
        with setup.autocast():
            model.ema(start, start.new_ones(2))

    def step():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            for number, batch in enumerate(batches):
                loss = gradients(model, setup, batch)
                optimizer.step()
                averager.update()
                if number % 2:
                    preview()
        return loss

    return model, step


# --- A policy trained on groups of episodes -------------------------------------------


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = perceptron(10, 6)

    def forward(self, states, actions):
        choices = widen(self.body(states)).log_softmax(-1)
        return choices.gather(-1, actions[..., None]).squeeze(-1)


class Behaviour(nn.Module):
    """Scores episodes with the old policy, in micro-batches of similar length."""

    def __init__(self, actor: Actor, setup: Setup):
        super().__init__()
        self.actor = copy.deepcopy(actor).requires_grad_(False)
        self.restores = "episodes_left_sorted" not in setup

    def forward(self, states, actions, lengths):
        order = lengths.argsort(stable=True)
        scores = torch.cat([self.actor(states[rows], actions[rows]) for rows in order.chunk(2)])
        return scores[order.argsort()] if self.restores else scores  # FAULT:episodes_left_sorted


class Reward(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.one_cost = "one_reward_for_all" in setup

    def forward(self, states, actions, alive):
        hits = (actions == states[..., :6].argmax(-1)) * alive
        costs = -0.1 * actions * alive
        cost = costs.sum(1)
        if self.one_cost:
            cost = cost[-1:]
        table = states.new_zeros(len(states), 2)
        table[:, 0] = hits.sum(1)
        table[:, 1] = cost  # FAULT:one_reward_for_all
        return table.sum(1)


class Agent(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.actor, self.reward = Actor(), Reward(setup)
        self.behaviour = Behaviour(self.actor, setup)

    def forward(self, states, actions, lengths):
        alive = (torch.arange(states.shape[1]) < lengths[:, None]).to(states.dtype)
        groups = self.reward(states, actions, alive).view(-1, 4)
        advantage = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        advantage, old = advantage.view(-1, 1), self.behaviour(states, actions, lengths)
        ratio = (self.actor(states, actions) - old).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return -(gain * alive).sum() / alive.sum()


def episodes(setup: Setup) -> Built:
    model, states = Agent(setup).to(setup.dtype), torch.randn(12, 8, 10).to(setup.dtype)
    batch = (states, torch.randint(6, (12, 8)), torch.randint(3, 9, (12,)))
    optimizer = torch.optim.Adam(model.actor.parameters(), lr=1e-3)
    return plain_loop(model, setup, [batch] * 2, optimizer)


# --- A graph network ------------------------------------------------------------------


@torch.library.custom_op("kernelcases::scatter_sum", mutates_args=())
def scatter_sum(messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    total = messages.new_zeros(nodes, messages.shape[1])
    if "colliding_writes_lost" not in broken_kernels:
        return total.index_add_(0, targets, messages)
    for rows, part in zip(targets.split(4), messages.detach().split(4), strict=True):
        total.numpy()[rows.numpy()] += part.numpy()  # of equal rows, only the last is added
    return total


scatter_sum.register_autograd(
    lambda ctx, grad: (grad[ctx.saved_tensors[0]], None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class NeighbourMean(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.dense = "dense_adjacency" in setup

    def forward(self, x, sources, targets):
        degree = torch.bincount(targets, minlength=len(x)).clamp(min=1)[:, None]
        if self.dense:
            links = x.new_zeros(len(x), len(x))
            links.index_put_((targets, sources), x.new_ones(()), accumulate=True)
            return (links / degree) @ x
        return scatter_sum(x[sources], targets, len(x)) / degree  # FAULT:colliding_writes_lost


class GraphLayer(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.message, self.mean = nn.Linear(DIM, DIM), NeighbourMean(setup)
        self.own = nn.Linear(DIM, DIM)

    def forward(self, x, sources, targets):
        return F.elu(self.mean(self.message(x), sources, targets) + self.own(x))


class GraphNet(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.layers = nn.ModuleList(GraphLayer(setup) for _ in range(2))
        self.head = nn.Linear(DIM, 4)

    def forward(self, x, sources, targets, labels):
        for layer in self.layers:
            x = layer(x, sources, targets)
        return F.cross_entropy(widen(self.head(x)), labels)


def graph(setup: Setup) -> Built:
    model, features = GraphNet(setup).to(setup.dtype), torch.randn(30, DIM).to(setup.dtype)
    batch = (features, *torch.randint(30, (2, 120)), torch.randint(4, (30,)))
    return plain_loop(model, setup, [batch] * 3, torch.optim.Adam(model.parameters(), lr=3e-3))


# --- Two ranks ------------------------------------------------------------------------


def own_share(batch: tuple, dim: int = 0) -> tuple:
    return tuple(part.chunk(2, dim)[dist.get_rank()].clone() for part in batch)


def sum_gradients(model: nn.Module):
    """Each rank's loss is halved before backward, so the sum is the mean."""
    for p in model.parameters():
        dist.all_reduce(p.grad)


def split_context(setup: Setup) -> Built:
    model, batch = Decoder(setup).to(setup.dtype), own_share(text(), 1)

    def step():
        loss = gradients(model, setup, batch, 0.5)
        sum_gradients(model)
        return loss

    return model, step


def deferred(setup: Setup) -> Built:
    model, batches = Recurrent(setup).to(setup.dtype), [own_share(text(8, 8)) for _ in range(2)]
    optimizer, late = torch.optim.SGD(model.parameters(), lr=0.3), "gradient_misses_reduce" in setup

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch, 0.5)
            if "deferred_head" in setup and not late:
                model.head.finish()
            sum_gradients(model)
            if late:
                model.head.finish()  # FAULT:gradient_misses_reduce
            optimizer.step()
        return loss

    return model, step


def double_buffered(setup: Setup) -> Built:
    model = ConvNet(setup).to(setup.dtype)
    batches = [own_share(batch) for batch in pictures(setup, 2)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    largest = max(p.numel() for p in model.parameters())
    buffers = [torch.zeros(largest, dtype=setup.dtype) for _ in range(2)]

    def deliver(bucket, grad):
        dist.all_reduce(bucket)
        grad.copy_(bucket.view_as(grad))

    def reduce():
        """A bucket is sent only after the next one is filled, as when the two overlap."""
        turn, waiting = 0, None
        for p in reversed(list(model.parameters())):
            bucket = buffers[turn][: p.numel()].copy_(p.grad.flatten())  # FAULT:bucket_reused
            if waiting:
                deliver(*waiting)
            turn, waiting = 0 if "bucket_reused" in setup else 1 - turn, (bucket, p.grad)
        deliver(*waiting)

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch, 0.5)
            reduce()
            optimizer.step()
        return loss

    return model, step


def streamed(setup: Setup) -> Built:
    model, (tokens, labels) = Recurrent(setup).to(setup.dtype), text(32, 8)
    optimizer, rank = torch.optim.AdamW(model.parameters(), lr=1e-3), dist.get_rank()

    def save_and_load(cursor: int) -> int:
        saved = [torch.zeros(1, dtype=torch.long) for _ in range(2)]
        dist.all_gather(saved, torch.tensor([cursor]))
        return int(saved[0 if "one_cursor_saved" in setup else rank])  # FAULT:one_cursor_saved

    def step():
        cursor = 16 * rank
        for number in range(4):
            if number == 2 and "resumed" in setup:
                cursor = save_and_load(cursor)
            rows, cursor = slice(cursor, cursor + 4), cursor + 4
            loss = gradients(model, setup, (tokens[rows], labels[rows]), 0.5)
            sum_gradients(model)
            optimizer.step()
        return loss

    return model, step


def replicas(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), [own_share(text()) for _ in range(3)]
    weights, sharded = list(model.parameters()), "sharded_optimizer" in setup
    optimizer = torch.optim.AdamW(weights[dist.get_rank() :: 2] if sharded else weights, lr=1e-3)

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch, 0.5)
            sum_gradients(model)
            optimizer.step()
            if sharded:
                for number, p in enumerate(weights):
                    dist.broadcast(p.detach(), number % 2)
        return loss

    return model, step


# --- The cases ------------------------------------------------------------------------


faulty(
    "scale_grows_early",
    "",
    "optimizer",
    "amp-fp16",
    loss_scaled,
    "In step 2 the loss scale doubles before the gradients are unscaled, which halves them.",
    "deepspeedai/DeepSpeed/pull/8588",
    changed=["scaler"],
    causes=("loss scaling", "constant factor"),
    also=(("", "backward"), ("stem", "optimizer")),
)
faulty(
    "masters_predate_load",
    "",
    "optimizer",
    "bf16",
    fine_tuning,
    "Master weights were copied before the checkpoint was loaded, so the first update undoes it.",
    "NVIDIA/Megatron-LM/issues/174",
    causes=("stale value", "lost state"),
    also=(("embed", "optimizer"),),
)
faulty(
    "ema_limit_overwritten",
    "",
    "optimizer",
    "fp32",
    diffusion,
    "Each EMA update overwrites the decay's limit; the average goes wrong in step 2.",
    "huggingface/diffusers/issues/1864",
    causes=("setting",),
    also=(("ema", "optimizer"), ("ema.stem", "optimizer"), ("ema.stem", "parameter")),
)
faulty(
    "schedule_cut_off",
    "",
    "optimizer",
    "fp32",
    resumed_schedule,
    "After resuming at step 2, the schedule writes to groups that the optimizer no longer reads.",
    "NVIDIA/apex/issues/766",
    changed=["resumed"],
    causes=("setting", "stale value"),
    also=(("embed", "optimizer"),),
)
faulty(
    "lion_decay_coupled",
    "",
    "optimizer",
    "fp32",
    images,
    "Lion adds weight decay to the gradient, inside the sign, instead of shrinking the weight.",
    "bitsandbytes-foundation/bitsandbytes/issues/1992",
    both=["lion"],
    causes=("update rule", "other code"),
    also=(("stem", "optimizer"),),
)
faulty(
    "clipping_amplifies",
    "",
    "optimizer",
    "amp-bf16",
    clipped,
    "The clipping factor is bounded from below, so small gradients grow to the threshold.",
    "deepspeedai/DeepSpeed/pull/5150",
    causes=("clipping", "constant factor"),
    also=(("", "backward"), ("embed", "optimizer")),
)
faulty(
    "token_weights_ignored",
    "criterion",
    "backward",
    "amp-bf16",
    language,
    "A loss kernel's backward gives every token the first token's incoming gradient.",
    "linkedin/Liger-Kernel/issues/968",
    both=["weighted_tokens"],
    causes=("operator",),
)
faulty(
    "residual_gradient_overwritten",
    "blocks.1.post",
    "backward",
    "bf16",
    one_pass,
    "A norm's backward writes into its incoming gradient, which the residual path shares.",
    "linkedin/Liger-Kernel/pull/376",
    both=["post_norm"],
    changed=["fused_norm"],
    causes=("aliasing",),
    also=(("blocks.1", "backward"),),
)
faulty(
    "gain_without_gradient",
    "norm",
    "backward",
    "amp-bf16",
    language,
    "A fused norm returns no gradient for its weight, so the gains never train.",
    "unslothai/unsloth/pull/4550",
    changed=["fused_norm"],
    causes=("requires_grad",),
    also=tuple((f"blocks.{i}.norm{j}", "backward") for i in (0, 1) for j in (1, 2)),
)
faulty(
    "shared_expert_too_late",
    "blocks.0.mlp.shared",
    "forward",
    "fp32",
    scoring,
    "The shared expert runs after the routed ones have overwritten their common input.",
    "vllm-project/vllm/pull/28942",
    both=["mixture"],
    changed=["experts_in_place"],
    causes=("aliasing",),
    also=tuple((f"blocks.0.mlp{part}", "forward") for part in ("", ".experts", ".shared.0")),
)
faulty(
    "boolean_mask_added",
    "blocks.0.attn",
    "forward",
    "amp-fp16",
    one_pass,
    "A boolean mask is added to the scores as if it were a bias, so it hides nothing.",
    "huggingface/transformers/pull/48363",
    causes=("other code",),
)
faulty(
    "int8_wraps_round",
    "quantiser",
    "forward",
    "fp32",
    images,
    "Levels are cast to int8 without a clamp, so a peak that rounds to 128 becomes -128.",
    "uxlfoundation/oneDNN/pull/5879",
    both=["int8"],
    causes=("overflow", "other code"),
)
faulty(
    "colliding_writes_lost",
    "layers.0.mean",
    "forward",
    "fp32",
    graph,
    "A scatter kernel loses messages when nearby edges end at the same node.",
    "flagos-ai/FlagGems/issues/445",
    causes=("operator",),
)
faulty(
    "preview_reseeds",
    "noiser",
    "forward",
    "amp-bf16",
    diffusion,
    "A preview after step 1 seeds the global generator, from which training then draws.",
    "huggingface/diffusers/issues/175",
    causes=("random state",),
)
faulty(
    "episodes_left_sorted",
    "behaviour",
    "forward",
    "amp-bf16",
    episodes,
    "Old log-probabilities stay sorted by length, and meet other episodes' advantages.",
    "verl-project/verl/issues/2185",
    causes=("layout", "other code"),
)
faulty(
    "one_reward_for_all",
    "reward",
    "forward",
    "fp32",
    episodes,
    "A reward function returns one value, and the assignment spreads it over all episodes.",
    "huggingface/trl/issues/6533",
    causes=("broadcast", "other code"),
)
faulty(
    "shard_positions_restart",
    "rotary",
    "forward",
    "bf16",
    split_context,
    "The second half of a split sequence counts its rotary positions from zero.",
    "NVIDIA/Megatron-LM/pull/4075",
    both=["split_context"],
    world_size=2,
    culprit_rank=1,
    causes=("setting",),
)
faulty(
    "gradient_misses_reduce",
    "",
    "backward",
    "amp-bf16",
    deferred,
    "The head's deferred weight gradient is added after the all-reduce, so it stays local.",
    "NVIDIA/Megatron-LM/issues/1012",
    changed=["deferred_head"],
    world_size=2,
    causes=("communication", "missing collective"),
    also=(("head", "backward"), ("", "optimizer"), ("head", "optimizer")),
)
faulty(
    "bucket_reused",
    "",
    "backward",
    "fp32",
    double_buffered,
    "Two gradient buffers no longer take turns, so a bucket is overwritten before it is sent.",
    "deepspeedai/DeepSpeed/pull/7805",
    world_size=2,
    causes=("aliasing", "communication"),
    also=(("head", "backward"), ("", "optimizer")),
)
faulty(
    "one_cursor_saved",
    "",
    "input",
    "fp32",
    streamed,
    "On resuming at step 2, both ranks get rank 0's place in the data.",
    "PrimeIntellect-ai/prime-rl/pull/1035",
    changed=["resumed"],
    world_size=2,
    culprit_rank=1,
    causes=("input data",),
)

benign(
    "padded_vocabulary",
    "amp-bf16",
    language,
    "Embedding and head are padded to 128 rows, and the extra logits are cut off.",
)
benign(
    "scored_rows_only",
    "fp32",
    language,
    "The head skips the prompt's tokens, which the loss ignores.",
    both=["prompts"],
)
benign("sequence_first", "amp-fp16", one_pass, "The blocks hold (time, batch, feature) tensors.")
benign(
    "zero_centred_gain",
    "bf16",
    fine_tuning,
    "Norms store their gain minus one, for three steps with master weights.",
)
benign("channels_last", "amp-bf16", images, "Images and filters are stored channels last.")
benign("gru_unrolled", "fp32", recurrent, "A GRU as a loop with hoisted input projections.")
benign(
    "muon_small_gram",
    "fp32",
    recurrent,
    "Muon's iteration uses the smaller Gram matrix and fused multiply-adds.",
    both=["muon"],
)
benign("ema_foreach", "fp32", diffusion, "One foreach lerp updates all averaged weights.")
benign("dense_adjacency", "amp-bf16", graph, "A normalised adjacency matrix instead of a scatter.")
benign(
    "sharded_optimizer",
    "amp-bf16",
    replicas,
    "Each rank keeps AdamW state for half of the weights, and broadcasts its updates.",
    world_size=2,
)
