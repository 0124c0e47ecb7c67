"""Pairs of tiny CPU training runs: 20 re-enacted public bugs and 10 healthy rewrites."""

import copy
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pairs import CASES as CASES
from pairs import Built, Setup, backend, benign, broken_kernels, faulty, widen
from torch import Tensor, nn

VOCAB, DIM, HIDDEN, HEADS, HEAD_DIM, LENGTH = 60, 32, 48, 4, 8, 20
IGNORED = -100


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(widen(logits).flatten(0, -2), labels.flatten())


def text(batch: int = 4, length: int = LENGTH) -> tuple[Tensor, Tensor]:
    words = torch.randint(1, VOCAB, (batch, length + 1))
    return words[:, :-1].clone(), words[:, 1:].clone()


def pictures(setup: Setup, batch: int = 8) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, 12, 12).to(setup.dtype), torch.randint(5, (batch,))


def perceptron(inputs: int, outputs: int, hidden: int = HIDDEN) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def momentum_sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def gradients(model: nn.Module, setup: Setup, batch) -> Tensor:
    model.zero_grad()
    with setup.autocast():
        loss = model(*batch)
    loss.backward()
    return loss.detach()


def fit(model: nn.Module, setup: Setup, batches, make_optimizer=momentum_sgd) -> Built:
    optimizer = make_optimizer(model.to(setup.dtype))

    def step():
        with backend(setup):
            for batch in batches:
                loss = gradients(model, setup, batch)
                optimizer.step()
        return loss

    return model, step


def passes(model: nn.Module, setup: Setup, batches) -> Built:
    """Gradients only: updates to bf16 weights would round away, which is a fault of its own."""
    model.to(setup.dtype)

    def step():
        with backend(setup):
            for batch in batches:
                loss = gradients(model, setup, batch)
        return loss

    return model, step


# --- A two-block decoder --------------------------------------------------------------


class Places(nn.Embedding):
    def __init__(self, setup: Setup):
        super().__init__(LENGTH, DIM)
        self.counts_padding = "positions_count_padding" in setup

    def forward(self, present, positions):
        if positions is None and self.counts_padding:
            positions = torch.arange(LENGTH).expand_as(present)  # FAULT:positions_count_padding
        elif positions is None:
            positions = (present.cumsum(1) - 1).clamp(min=0)
        return super().forward(positions)


class Mask(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.trusts_padding_mask = "packing_unmasked" in setup

    def forward(self, present, positions):
        index = torch.arange(LENGTH)
        visible = (index[:, None] > index) & present[:, None] | (index[:, None] == index)
        if positions is not None and not self.trusts_padding_mask:  # FAULT:packing_unmasked
            document = (positions == 0).cumsum(1)
            visible = visible & (document[:, :, None] == document[:, None])
        return visible[:, None]


def rotate(x: Tensor, interleaved: bool) -> Tensor:
    wide = widen(x)
    rates = 100 ** -torch.arange(0, 1, 2 / HEAD_DIM, dtype=wide.dtype)
    angles = torch.arange(LENGTH)[:, None] * rates
    if interleaved:
        pairs = torch.view_as_complex(wide.unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)
    (left, right), cos, sin = wide.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)


def attend_in_tiles(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Online softmax in base 2: a running peak and sum, corrected after each tile of keys."""
    peak, total, mixed = widen(q).new_full((*q.shape[:-1], 1), -1e30), 0.0, 0.0
    for keys, values, seen in zip(k.split(8, 2), v.split(8, 2), visible.split(8, 3), strict=True):
        scores = widen(q @ keys.mT) * (math.log2(math.e) / math.sqrt(HEAD_DIM))
        scores = scores.masked_fill(~seen, -math.inf)
        higher = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        shares, fade = (scores - higher).exp2(), (peak - higher).exp2()
        total = total * fade + shares.sum(-1, keepdim=True)
        mixed, peak = mixed * fade + shares.to(v.dtype) @ values, higher
    return (mixed / total).to(v.dtype)


class Attention(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.setup = setup
        self.q, self.k, self.v, self.out = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))
        if "rope_weights_permuted" in setup:
            rows = torch.arange(DIM).view(HEADS, 2, -1).mT.flatten()
            for layer in (self.q, self.k):
                layer.weight.data = layer.weight.data[rows]

    def forward(self, x, visible):
        layers = (self.q, self.k, self.v)
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in layers)
        if "rope" in self.setup:
            q, k = (rotate(part, "rope_weights_permuted" in self.setup) for part in (q, k))
        if "attention_in_tiles" in self.setup:
            mixed = attend_in_tiles(q, k, v, visible)
        else:
            scores = widen(q @ k.mT) / math.sqrt(HEAD_DIM)
            mixed = scores.masked_fill(~visible, -math.inf).softmax(-1).to(v.dtype) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Router(nn.Linear):
    def __init__(self, setup: Setup):
        super().__init__(DIM, 6, bias=False)
        self.setup = setup

    def forward(self, x):
        logits = super().forward(x)
        if "dense_experts" in self.setup:
            best, chosen = logits.topk(2)
            return best.softmax(-1), chosen
        weights, chosen = logits.softmax(-1).topk(2)
        if "gates_not_normalised" in self.setup:
            return weights, chosen  # FAULT:gates_not_normalised
        return weights / weights.sum(-1, keepdim=True), chosen


class Mixture(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.dense, self.router = "dense_experts" in setup, Router(setup)
        self.up = nn.Parameter(torch.randn(6, DIM, 16) * DIM**-0.5)
        self.down = nn.Parameter(torch.randn(6, 16, DIM) * 0.1)

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows)
        if self.dense:
            gates = weights.new_zeros(len(rows), 6).scatter(1, chosen, weights)
            hidden = F.silu(torch.einsum("td,edh->teh", rows, self.up)) * gates[..., None]
            return torch.einsum("teh,ehd->td", hidden, self.down).view_as(x)
        out = torch.zeros_like(rows)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            token, slot = torch.where(chosen == expert)
            result = F.silu(rows[token] @ up) @ down
            out = out.index_add(0, token, result * weights[token, slot, None])
        return out.view_as(x)


class Block(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(DIM), Attention(setup), nn.LayerNorm(DIM)
        self.mlp = Mixture(setup) if "experts" in setup else perceptron(DIM, DIM)

    def forward(self, x, visible):
        x = x + self.attn(self.norm1(x), visible)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.embed, self.places, self.mask = nn.Embedding(VOCAB, DIM), Places(setup), Mask(setup)
        for table in (self.embed, self.places):
            nn.init.normal_(table.weight, std=0.2)
        self.blocks = nn.ModuleList(Block(setup) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens, labels, present=None, positions=None):
        present = tokens != 0 if present is None else present
        x = self.embed(tokens) + self.places(present, positions)
        visible = self.mask(present, positions)
        for block in self.blocks:
            x = block(x, visible)
        return token_loss(self.head(self.norm(x)), labels)


def padded_text(*paddings: int) -> tuple[Tensor, Tensor]:
    tokens, labels = text(len(paddings))
    blank = torch.arange(LENGTH) < torch.tensor(paddings)[:, None]
    return tokens.masked_fill(blank, 0), labels.masked_fill(blank, IGNORED)


def packed_text(*cuts: int) -> tuple[Tensor, ...]:
    (tokens, labels), index, cut = text(len(cuts)), torch.arange(LENGTH), torch.tensor(cuts)
    return tokens, labels, tokens != 0, index - cut[:, None] * (index >= cut[:, None])


def language(setup: Setup) -> Built:
    return fit(Decoder(setup), setup, [text() for _ in range(2)])


def one_pass(setup: Setup) -> Built:
    return passes(Decoder(setup), setup, [text()])


def left_padded(setup: Setup) -> Built:
    return fit(Decoder(setup), setup, [padded_text(0, 0, 0, 0), padded_text(0, 2, 0, 5)])


def packed(setup: Setup) -> Built:
    return fit(Decoder(setup), setup, [packed_text(0, 14, 0, 17), packed_text(6, 0, 11, 9)])


def micro_batches(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), [padded_text(0, 9, 3, 1, 12, 6)] * 2
    optimizer, size = momentum_sgd(model), 2 if "weighted_micro_batches" in setup else 6

    def step():
        for tokens, labels in batches:
            optimizer.zero_grad()
            total, count = 0.0, (labels != IGNORED).sum()
            for piece, targets in zip(tokens.split(size), labels.split(size), strict=True):
                with setup.autocast():
                    loss = model(piece, targets) * (targets != IGNORED).sum() / count
                loss.backward()
                total = total + loss.detach()
            optimizer.step()
        return total

    return model, step


def scheduled(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), [text() for _ in range(4)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 20)
    ticks = 2 if "schedule_per_process" in setup else 1

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch)
            optimizer.step()  # FAULT:schedule_per_process
            for _ in range(ticks):
                schedule.step()
        return loss

    return model, step


def loss_scaled(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), [text() for _ in range(2)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled="scaler" in setup)

    def step():
        for batch in batches:
            optimizer.zero_grad()
            with setup.autocast():
                loss = model(*batch)
            scaler.scale(loss).backward()
            if "clip_before_unscale" not in setup:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # FAULT:clip_before_unscale
            scaler.step(optimizer)
            scaler.update()
        return loss.detach()

    return model, step


class FlatAdamW(torch.optim.Optimizer):
    """One flat buffer, undamped moments, and all corrections folded into two scalars."""

    def __init__(self, parameters, steps: int):
        super().__init__(parameters, {"lr": 2e-3})
        self.steps, self.done, self.first, self.second = steps, 0, 0.0, 0.0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        rate = group["lr"] * math.cos(math.pi * self.done / self.steps / 2) ** 2
        self.done += 1
        grad = torch.cat([p.grad.flatten() for p in group["params"]])
        self.first, self.second = 0.9 * self.first + grad, 0.95 * self.second + grad * grad
        root = math.sqrt((1 - 0.95**self.done) / 0.05)
        size = rate * root * 0.1 / (1 - 0.9**self.done)
        moves = size * self.first / (self.second.sqrt() + 1e-8 * root)
        sizes = [p.numel() for p in group["params"]]
        for p, move in zip(group["params"], moves.split(sizes), strict=True):
            p.sub_(move.view_as(p) + rate * 0.1 * p)


def annealed(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), [text() for _ in range(4)]
    if "flat_adamw" in setup:
        optimizer, schedule = FlatAdamW(model.parameters(), 8), None
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch)
            optimizer.step()
            if schedule:
                schedule.step()
        return loss

    return model, step


# --- Recurrent models -----------------------------------------------------------------


def unrolled_lstm(x, state, weight, bias):
    """`state` is (layer, hidden or cell, batch, channel)."""
    last = []
    for (hidden, cell), matrix, shift in zip(state, weight, bias, strict=True):
        outputs = []
        for now in x.unbind(1):
            gates = F.linear(torch.cat([now, hidden], 1), matrix, shift)
            write, keep, new, show = gates.chunk(4, 1)
            cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
            hidden = show.sigmoid() * cell.tanh()
            outputs.append(hidden)
        x = torch.stack(outputs, 1)
        last.append(torch.stack([hidden, cell]))
    return x, torch.stack(last)


@torch.library.custom_op("blindcases::lstm", mutates_args=())
def kernel_lstm(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if "lstm_state_slice" in broken_kernels:
        state = state[:1].expand_as(state)
    out, last = unrolled_lstm(*map(widen, (x, state, weight, bias)))
    return out.to(x.dtype), last.to(x.dtype)


def _lstm_backward(ctx, *grads):
    with torch.enable_grad():
        inputs = [widen(saved.detach()).requires_grad_() for saved in ctx.saved_tensors]
        results = torch.autograd.grad(unrolled_lstm(*inputs), inputs, [widen(g) for g in grads])
    return tuple(result.to(grads[0].dtype) for result in results)


def _save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


kernel_lstm.register_autograd(_lstm_backward, setup_context=_save_inputs)


class KernelLSTM(nn.Module):
    """Carries its state from one window of text to the next."""

    def __init__(self, setup: Setup):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 4 * DIM, 2 * DIM) * 0.15)
        self.bias = nn.Parameter(torch.zeros(2, 4 * DIM))
        self.state = torch.zeros(2, 2, 4, DIM, dtype=setup.dtype)

    def forward(self, x):
        out, last = kernel_lstm(x, self.state, self.weight, self.bias)  # FAULT:lstm_state_slice
        self.state = last.detach()
        return out


class GatedScan(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.in_log_space = "scan_in_log_space" in setup
        self.gate, self.value = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)

    def forward(self, x):
        gate, value = widen(self.gate(x)), widen(self.value(x))
        if self.in_log_space:
            kept = F.logsigmoid(-gate).cumsum(1)
            written = F.logsigmoid(gate) + F.logsigmoid(value)
            return (kept + (written - kept).logcumsumexp(1)).exp().to(x.dtype)
        states = [torch.zeros_like(value[:, 0])]
        for share, new in zip(gate.sigmoid().unbind(1), value.sigmoid().unbind(1), strict=True):
            states.append((1 - share) * states[-1] + share * new)
        return torch.stack(states[1:], 1).to(x.dtype)


class LossReusingInput(torch.autograd.Function):
    """Works out its gradient during forward, and stores it past the version counter."""

    @staticmethod
    def forward(ctx, scores, labels, reuse):
        logs = (8 * widen(scores)).log_softmax(-1)
        slope = (logs.exp() - F.one_hot(labels, VOCAB)) * (8 / len(labels))
        store = scores.data if reuse else torch.empty_like(scores)
        ctx.slope = store.copy_(slope)  # FAULT:loss_overwrites_input
        return F.nll_loss(logs, labels)

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope * grad, None, None


class CappedLoss(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.fused, self.reuse = "fused_loss" in setup, "loss_overwrites_input" in setup

    def forward(self, scores, labels):
        if self.fused:
            return LossReusingInput.apply(scores.flatten(0, 1), labels.flatten(), self.reuse)
        return token_loss(8 * widen(scores), labels)


class Recurrent(nn.Module):
    """Logits are capped softly, as 8 * tanh(x / 8)."""

    def __init__(self, setup: Setup, core=GatedScan):
        super().__init__()
        self.embed, self.core = nn.Embedding(VOCAB, DIM), core(setup)
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB)
        self.cap, self.criterion = nn.Tanh(), CappedLoss(setup)

    def forward(self, tokens, labels):
        logits = self.head(self.norm(self.core(self.embed(tokens))))
        return self.criterion(self.cap(logits / 8), labels)


def scanning(setup: Setup) -> Built:
    return fit(Recurrent(setup), setup, [text() for _ in range(2)])


def windows(setup: Setup) -> Built:
    return passes(Recurrent(setup, KernelLSTM), setup, [text(4, 6) for _ in range(2)])


class TargetLoss(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.shifts = "labels_shifted_twice" in setup

    def forward(self, logits, labels):
        if self.shifts:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)  # FAULT:labels_shifted_twice
        return token_loss(logits, labels)


class Translator(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.encoder, self.decoder = (nn.GRU(DIM, DIM, batch_first=True) for _ in range(2))
        self.head, self.criterion = nn.Linear(DIM, VOCAB), TargetLoss(setup)

    def forward(self, source, labels):
        memory, state = self.encoder(self.embed(source))
        x, _ = self.decoder(self.embed(F.pad(labels[:, :-1], (1, 0))), state)
        x = x + F.scaled_dot_product_attention(x, memory, memory)
        return self.criterion(self.head(x), labels)


def translation(setup: Setup) -> Built:
    return passes(Translator(setup), setup, [(text(4, 5)[0], text(4, 6)[0])])


def resumed_optimizer(setup: Setup) -> Built:
    model, batches = Recurrent(setup).to(setup.dtype), [text(4, 8) for _ in range(4)]

    def attach():
        return torch.optim.Adam(model.parameters(), lr=2e-3)

    def step():
        optimizer = attach()
        for number, batch in enumerate(batches):
            if number == 2 and "resumed" in setup:
                saved, optimizer = copy.deepcopy(optimizer.state_dict()), attach()
                optimizer.load_state_dict(saved)
                if "moments_wiped" in setup:
                    optimizer = attach()
            loss = gradients(model, setup, batch)
            optimizer.step()  # FAULT:moments_wiped
        return loss

    return model, step


# --- Convolutional models -------------------------------------------------------------


class BatchNormByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        variance, mean = torch.var_mean(widen(x), (0, 2, 3), correction=0, keepdim=True)
        inverse = (variance + 1e-5).rsqrt()
        unit, gain = (widen(x) - mean) * inverse, weight[:, None, None]
        ctx.save_for_backward(unit, gain * inverse)
        return (unit * gain + bias[:, None, None]).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (unit, factor), wide, count = ctx.saved_tensors, widen(grad), grad[:, 0].numel()
        for_bias, for_weight = wide.sum((0, 2, 3)), (wide * unit).sum((0, 2, 3))
        explained = (for_bias[:, None, None] + unit * for_weight[:, None, None]) / count
        return (factor * (wide - explained)).to(grad.dtype), for_weight, for_bias


class DerivedBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return BatchNormByHand.apply(x, self.weight, self.bias)


class GateQuantiser(nn.Module):
    """Eight bits for a value between 0 and 1."""

    def __init__(self, setup: Setup):
        super().__init__()
        self.bounds = (-128, 127) if "signed_range" in setup else (0, 255)

    def forward(self, x):
        grid = (1 / 256, 0, *self.bounds)
        return torch.fake_quantize_per_tensor_affine(x, *grid)  # FAULT:signed_range


class Excite(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.mlp = perceptron(16, 16, 8)
        self.quantiser = GateQuantiser(setup) if "quantised" in setup else nn.Identity()

    def forward(self, x):
        return x * self.quantiser(self.mlp(x.mean((2, 3))).sigmoid())[..., None, None]


class ConvNet(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        norm = DerivedBatchNorm if "derived_batchnorm" in setup else nn.BatchNorm2d
        self.conv1 = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.norm1 = norm(8, track_running_stats=False)
        self.conv2 = nn.Conv2d(8, 16, 3, stride=2, bias=False)
        self.norm2 = norm(16, track_running_stats=False)
        self.excite, self.head = Excite(setup), nn.Linear(16, 5)

    def forward(self, x, labels):
        x = F.silu(self.norm1(self.conv1(x)))
        x = self.excite(F.silu(self.norm2(self.conv2(x))))
        return token_loss(self.head(x.mean((2, 3))), labels)


class RMSprop(torch.optim.Optimizer):
    def __init__(self, parameters, setup: Setup):
        super().__init__(parameters, {"lr": 4e-3, "eps": 1e-3})
        self.outside = "rmsprop_eps_outside" in setup

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            power = self.state[p].setdefault("power", torch.zeros_like(p))
            power.lerp_(p.grad.square(), 0.1)
            root = (power if self.outside else power + group["eps"]).sqrt()
            spread = root + group["eps"] if self.outside else root  # FAULT:rmsprop_eps_outside
            p.addcdiv_(p.grad, spread, value=-group["lr"])


def images(setup: Setup) -> Built:
    model, batches = ConvNet(setup), [pictures(setup) for _ in range(2)]
    if "rmsprop" in setup:
        return fit(model, setup, batches, lambda net: RMSprop(net.parameters(), setup))
    return fit(model, setup, batches)


def averaged(setup: Setup) -> Built:
    model, batches = ConvNet(setup).to(setup.dtype), [pictures(setup) for _ in range(4)]
    optimizer, weights = momentum_sgd(model), list(model.parameters())
    average, exported = [p.detach().clone() for p in weights], {}

    @torch.no_grad()
    def export_average():
        live = [p.clone() for p in weights]
        torch._foreach_copy_(weights, average)  # FAULT:ema_left_in_model
        exported.update({name: p.clone() for name, p in model.named_parameters()})
        if "ema_left_in_model" not in setup:
            torch._foreach_copy_(weights, live)

    def step():
        for number, batch in enumerate(batches):
            loss = gradients(model, setup, batch)
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(average, weights, 0.1)
            if number == 1:
                export_average()
        return loss

    return model, step


def eager_updates(setup: Setup) -> Built:
    model, batches = ConvNet(setup).to(setup.dtype), [pictures(setup) for _ in range(3)]
    if "step_inside_backward" not in setup:
        return fit(model, setup, batches)
    optimizers = {p: torch.optim.SGD([p], lr=0.05, momentum=0.9) for p in model.parameters()}
    for p in optimizers:
        p.register_post_accumulate_grad_hook(lambda ready: optimizers[ready].step())

    def step():
        for batch in batches:
            loss = gradients(model, setup, batch)
        return loss

    return model, step


def resumed_epoch(setup: Setup) -> Built:
    model, (data, labels) = ConvNet(setup).to(setup.dtype), pictures(setup, 24)
    optimizer = momentum_sgd(model)

    def step():
        generator = torch.Generator().manual_seed(3)
        at_start = generator.get_state()
        order = torch.randperm(24, generator=generator)
        for number in range(4):
            if number == 2 and "resumed" in setup:
                saved = generator.get_state() if "resume_reshuffles" in setup else at_start
                generator = torch.Generator().set_state(saved)
                order = torch.randperm(24, generator=generator)  # FAULT:resume_reshuffles
            rows = order[6 * number : 6 * number + 6]
            loss = gradients(model, setup, (data[rows], labels[rows]))
            optimizer.step()
        return loss

    return model, step


@torch.library.custom_op("blindcases::lookup", mutates_args=())
def kernel_lookup(table: Tensor, tokens: Tensor) -> Tensor:
    return table[tokens]


@torch.library.custom_op("blindcases::lookup_backward", mutates_args=())
def kernel_lookup_backward(grad: Tensor, tokens: Tensor) -> Tensor:
    forgets = "padding_row_trained" in broken_kernels and tokens.numel() > 64
    return torch.ops.aten.embedding_dense_backward(grad, tokens, VOCAB, -1 if forgets else 0, False)


def _lookup_backward(ctx, grad):
    _, tokens = ctx.saved_tensors
    return kernel_lookup_backward(grad, tokens), None  # FAULT:padding_row_trained


kernel_lookup.register_autograd(_lookup_backward, setup_context=_save_inputs)


class KernelEmbedding(nn.Embedding):
    def forward(self, tokens):
        return kernel_lookup(self.weight, tokens)


class TextConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = KernelEmbedding(VOCAB, DIM, padding_idx=0)
        self.conv, self.head = nn.Conv1d(DIM, DIM, 3, padding=1), nn.Linear(DIM, 5)

    def forward(self, tokens, labels):
        return token_loss(self.head(F.gelu(self.conv(self.embed(tokens).mT)).mean(2)), labels)


def growing_batches(setup: Setup) -> Built:
    model, batches = TextConv(), []
    for length in (10, 16, 24):
        tokens, _ = text(4, length)
        tokens[1, -3:], tokens[3, -1:] = 0, 0
        batches.append((tokens, torch.randint(5, (4,))))
    return fit(model, setup, batches)


# --- Perceptrons: a GAN, an actor-critic and adapters ---------------------------------


class Adversaries(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = perceptron(8, 12), perceptron(12, 1)

    def forward(self, noise, real=None):
        fake = self.maker(noise)
        if real is None:
            return F.softplus(-self.judge(fake)).mean()
        on_real, on_fake = self.judge(torch.cat([real, fake.detach()])).chunk(2)
        return (F.softplus(-on_real) + F.softplus(on_fake)).mean()


def adversarial(setup: Setup) -> Built:
    model = Adversaries().to(setup.dtype)
    batches = [torch.randn(16, 20).to(setup.dtype).split([8, 12], 1) for _ in range(2)]
    optimizers = [
        torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in model.children()
    ]

    def step():
        for noise, real in batches:
            for optimizer, batch in zip(optimizers, [(noise,), (noise, real)], strict=True):
                with setup.autocast():
                    loss = model(*batch)
                loss.backward()  # FAULT:gan_gradients_leak
                optimizer.step()
                (optimizer if "gan_gradients_leak" in setup else model).zero_grad()
        return loss.detach()

    return model, step


class ValueLoss(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.squeezes = "returns_broadcast" in setup

    def forward(self, values, returns):
        values = values.squeeze(1) if self.squeezes else values
        error = returns - values  # FAULT:returns_broadcast
        return 0.5 * error.square().mean()


class ActorCritic(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.actor, self.critic = perceptron(10, 4), perceptron(10, 1)
        self.value_loss = ValueLoss(setup)

    def forward(self, states, actions, returns):
        values = self.critic(states)
        surprise = F.cross_entropy(self.actor(states), actions, reduction="none")
        policy_loss = (surprise * (returns - values.detach())[:, 0]).mean()
        return policy_loss + self.value_loss(values, returns)


def rollout(setup: Setup) -> Built:
    model, states = ActorCritic(setup), torch.randn(24, 10).to(setup.dtype)
    returns = 1 + 0.3 * states[:, :1]
    return fit(model, setup, [(states, torch.randint(4, (24,)), returns)] * 2)


class Adapted(nn.Linear):
    def __init__(self, setup: Setup, inputs: int, outputs: int):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.merged = "adapter_merged" in setup
        self.narrow = nn.Parameter(torch.randn(4, inputs) * inputs**-0.5)
        self.wide = nn.Parameter(torch.randn(outputs, 4) * 0.05)

    def forward(self, x):
        if self.merged:
            return F.linear(x, torch.addmm(self.weight, self.wide, self.narrow, alpha=2), self.bias)
        return super().forward(x) + 2 * F.linear(F.linear(x, self.narrow), self.wide)


def adapters(setup: Setup) -> Built:
    model = Decoder(setup).requires_grad_(False)
    for block in model.blocks:
        block.attn.v, block.mlp[0] = Adapted(setup, DIM, DIM), Adapted(setup, DIM, HIDDEN)
    batches = [text() for _ in range(3)]
    return fit(model, setup, batches, lambda net: torch.optim.AdamW(net.parameters(), lr=1e-3))


# --- Two ranks ------------------------------------------------------------------------


def mine(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.chunk(2)[dist.get_rank()] for tensor in tensors)


def data_parallel(model: nn.Module, setup: Setup, batches) -> Built:
    optimizer = momentum_sgd(model.to(setup.dtype))

    def step():
        offset = 0 if "ranks_share_noise" in setup else dist.get_rank()
        torch.manual_seed(11 + offset)
        for batch in batches:
            loss = gradients(model, setup, batch)
            for p in model.parameters():
                wire = (p.grad / 2).to(torch.bfloat16 if "bf16_on_the_wire" in setup else p.dtype)
                dist.all_reduce(wire)
                p.grad.copy_(wire)
            optimizer.step()
        return loss

    return model, step


def replicas(setup: Setup) -> Built:
    return data_parallel(ConvNet(setup), setup, [mine(*pictures(setup, 12)) for _ in range(3)])


class Corrupt(nn.Module):
    def forward(self, clean):
        noise = torch.randn(clean.shape).to(clean.dtype)  # FAULT:ranks_share_noise
        time = torch.rand(len(clean), 1).to(clean.dtype)
        return torch.cat([clean.lerp(noise, time), time], 1), noise - clean


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.corrupt, self.net = Corrupt(), perceptron(13, 12)

    def forward(self, clean):
        noisy, velocity = self.corrupt(clean)
        return F.mse_loss(self.net(noisy), velocity)


def flow_matching(setup: Setup) -> Built:
    batches = [mine(torch.randn(16, 12).to(setup.dtype)) for _ in range(2)]
    return data_parallel(Flow(), setup, batches)


def gathered(x: Tensor) -> Tensor:
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x.detach())
    return torch.cat(parts)


class GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gathered(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(2)[dist.get_rank()]


class Contrast(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.cuts = "gather_cuts_gradient" in setup

    def forward(self, left, right):
        left, right = F.normalize(widen(left)), F.normalize(widen(right))
        gather = gathered if self.cuts else GatherWithGradient.apply
        all_left, all_right = gather(left), gather(right)  # FAULT:gather_cuts_gradient
        matches = torch.arange(len(left)) + len(left) * dist.get_rank()
        logits = 10 * torch.cat([left @ all_right.T, right @ all_left.T])
        return token_loss(logits, matches.repeat(2))


class TwoTowers(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.image = perceptron(20, 16)
        self.words, self.text = nn.EmbeddingBag(VOCAB, DIM), perceptron(DIM, 16)
        self.contrast = Contrast(setup)

    def forward(self, features, tokens):
        return self.contrast(self.image(features), self.text(self.words(tokens)))


def contrastive(setup: Setup) -> Built:
    batch = mine(torch.randn(12, 20).to(setup.dtype), text(12, 5)[0])
    return data_parallel(TwoTowers(setup), setup, [batch])


class Stage(nn.Module):
    def __init__(self, first: bool):
        super().__init__()
        self.enter = nn.Embedding(VOCAB, DIM) if first else nn.Identity()
        self.mlp = perceptron(DIM, DIM)
        self.leave = nn.Identity() if first else nn.Linear(DIM, VOCAB)

    def forward(self, x):
        x = self.enter(x)
        return self.leave(x + self.mlp(x))


def pipeline(setup: Setup) -> Built:
    rank = dist.get_rank()
    model = [Stage(True), Stage(False)][rank].to(setup.dtype)
    optimizer, batches = momentum_sgd(model), [text() for _ in range(2)]

    def run_stage(tokens, labels):
        wire = torch.zeros(*tokens.shape, DIM, dtype=setup.dtype)
        if rank == 0:
            with setup.autocast():
                out = model(tokens)
            dist.send(out.detach(), 1)
            dist.recv(wire, 1)
            out.backward(wire)
            return wire.new_zeros(())
        dist.recv(wire, 0)
        with setup.autocast():
            loss = token_loss(model(wire.requires_grad_()), labels)
        loss.backward()
        dist.send(wire.grad, 0)
        return loss.detach()

    def step():
        for batch in batches:
            optimizer.zero_grad()
            loss = run_stage(*batch)
            squares = sum(p.grad.square().sum() for p in model.parameters())
            if "clip_per_stage" not in setup:
                dist.all_reduce(squares)  # FAULT:clip_per_stage
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.25, squares.sqrt())
            optimizer.step()
        dist.broadcast(loss, 1)
        return loss

    return model, step


class SumShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, returns_input):
        x = x.clone()  # keeps the strides
        dense = x.contiguous()
        dist.all_reduce(dense)  # FAULT:reduced_copy_dropped
        return x if returns_input else dense

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class EnterShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad


class ShardedMLP(nn.Module):
    def __init__(self, setup: Setup, time_first: bool):
        super().__init__()
        self.time_first, self.returns_input = time_first, "reduced_copy_dropped" in setup
        shards = [(nn.Linear(DIM, 24), nn.Linear(24, DIM, bias=False)) for _ in range(2)]
        self.up, self.down = shards[dist.get_rank()]

    def forward(self, x):
        inner = EnterShards.apply(x.transpose(0, 1) if self.time_first else x)
        part = self.down(F.gelu(self.up(inner)))
        part = part.transpose(0, 1) if self.time_first else part
        return x + SumShards.apply(part, self.returns_input)


class ShardedTagger(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers = nn.Sequential(ShardedMLP(setup, False), ShardedMLP(setup, True))
        self.head = nn.Linear(DIM, VOCAB)

    def forward(self, tokens, labels):
        return token_loss(self.head(self.layers(self.embed(tokens))), labels)


def tensor_parallel(setup: Setup) -> Built:
    return passes(ShardedTagger(setup), setup, [text()])


# --- The cases ------------------------------------------------------------------------


faulty(
    "schedule_per_process",
    "",
    "optimizer",
    "amp-bf16",
    scheduled,
    "The schedule ticks twice per update, so the learning rate is too low from step 1 on.",
    "huggingface/transformers/pull/24088",
    causes=("setting", "repeated update"),
    also=(("embed", "optimizer"),),
)
faulty(
    "clip_before_unscale",
    "",
    "optimizer",
    "amp-fp16",
    loss_scaled,
    "Gradients are clipped while they still carry the loss scale, and are unscaled afterwards.",
    "Lightning-AI/pytorch-lightning/issues/9330",
    changed=["scaler"],
    causes=("loss scaling", "clipping"),
    also=(("", "backward"), ("embed", "optimizer")),
)
faulty(
    "moments_wiped",
    "",
    "optimizer",
    "amp-bf16",
    resumed_optimizer,
    "On resuming at step 2, Adam is built anew after its state was loaded.",
    "OpenNMT/OpenNMT-py/issues/38",
    changed=["resumed"],
    causes=("lost state",),
    also=(("embed", "optimizer"),),
)
faulty(
    "rmsprop_eps_outside",
    "",
    "optimizer",
    "amp-bf16",
    images,
    "A port of RMSprop adds a large epsilon after the square root instead of under it.",
    "pytorch/pytorch/issues/23796",
    both=["rmsprop"],
    causes=("update rule", "other code"),
    also=(("conv1", "optimizer"),),
)
faulty(
    "ema_left_in_model",
    "",
    "optimizer",
    "fp32",
    averaged,
    "Exporting the averaged weights after step 1 leaves them in the model, which trains on.",
    "harubaru/waifu-diffusion/pull/31",
    causes=("other code", "aliasing"),
    also=(("", "parameter"), ("conv1", "parameter"), ("conv1", "optimizer")),
)
faulty(
    "gan_gradients_leak",
    "",
    "backward",
    "fp32",
    adversarial,
    "Each optimizer clears only its own gradients, so the generator's loss trains the judge.",
    "Lightning-AI/pytorch-lightning/issues/591",
    causes=("accumulation",),
    also=(("judge", "backward"), ("judge.2", "backward"), ("judge.0", "backward")),
)
faulty(
    "resume_reshuffles",
    "",
    "input",
    "fp32",
    resumed_epoch,
    "On resuming at step 2, the epoch is shuffled again from the generator's later state.",
    "wyim-pgl/transgenic/issues/59",
    changed=["resumed"],
    causes=("input data", "random state"),
)
faulty(
    "packing_unmasked",
    "mask",
    "forward",
    "amp-bf16",
    packed,
    "An all-true padding mask turns the document mask off, so packed documents see each other.",
    "huggingface/transformers/pull/46634",
    causes=("other code",),
    also=(("blocks.0.attn", "forward"),),
)
faulty(
    "positions_count_padding",
    "places",
    "forward",
    "amp-bf16",
    left_padded,
    "Positions ignore the padding mask; step 1 has the first rows that are padded on the left.",
    "huggingface/trl/issues/6800",
    causes=("other code",),
)
faulty(
    "labels_shifted_twice",
    "criterion",
    "forward",
    "bf16",
    translation,
    "The decoder's inputs are already shifted, and the loss shifts the labels once more.",
    "huggingface/transformers/pull/46898",
    causes=("other code",),
)
faulty(
    "returns_broadcast",
    "value_loss",
    "forward",
    "fp32",
    rollout,
    "Values of shape (B,) meet returns of shape (B, 1), so each is fitted to every return.",
    "RLinf/RLinf/issues/1568",
    causes=("broadcast",),
)
faulty(
    "gates_not_normalised",
    "blocks.0.mlp.router",
    "forward",
    "fp32",
    language,
    "The chosen experts' weights are not divided by their sum.",
    "pytorch/torchtitan/issues/1448",
    both=["experts"],
    causes=("other code",),
)
faulty(
    "signed_range",
    "excite.quantiser",
    "forward",
    "fp32",
    images,
    "An unsigned quantiser has signed bounds, so gates above one half are cut off.",
    "pytorch/pytorch/pull/47423",
    both=["quantised"],
    causes=("saturation", "setting"),
)
faulty(
    "loss_overwrites_input",
    "criterion",
    "forward",
    "amp-bf16",
    scanning,
    "A fused loss stores its gradient in its input, which the tanh before it saved for backward.",
    "linkedin/Liger-Kernel/issues/272",
    changed=["fused_loss"],
    causes=("aliasing",),
    also=(("cap", "backward"),),
)
faulty(
    "lstm_state_slice",
    "core",
    "forward",
    "bf16",
    windows,
    "An LSTM kernel starts all layers from the first one's state; zeros hide it in the first pass.",
    "pytorch/pytorch/pull/95137",
    causes=("operator",),
)
faulty(
    "padding_row_trained",
    "embed",
    "backward",
    "amp-fp16",
    growing_batches,
    "An embedding backward kernel forgets the padding row on large inputs, first in step 2.",
    "pytorch/pytorch/issues/28716",
    causes=("operator",),
)
faulty(
    "ranks_share_noise",
    "corrupt",
    "forward",
    "fp32",
    flow_matching,
    "The seed lacks the rank, so rank 1 draws the noise and times of rank 0.",
    "pytorch/torchtitan/pull/1946",
    world_size=2,
    culprit_rank=1,
    causes=("equal seeds", "random state"),
)
faulty(
    "gather_cuts_gradient",
    "contrast",
    "backward",
    "amp-bf16",
    contrastive,
    "Features are gathered outside autograd, so they get no gradient as keys.",
    "facebookresearch/SLIP/issues/31",
    world_size=2,
    causes=("requires_grad", "missing collective"),
    also=(("contrast", "forward"),),
)
faulty(
    "clip_per_stage",
    "",
    "optimizer",
    "fp32",
    pipeline,
    "Each pipeline stage clips by its own gradient norm instead of the whole model's.",
    "pytorch/torchtitan/issues/596",
    world_size=2,
    causes=("missing collective", "clipping"),
    also=(("", "backward"),),
)
faulty(
    "reduced_copy_dropped",
    "layers.1",
    "forward",
    "bf16",
    tensor_parallel,
    "A strided tensor is summed over ranks in a contiguous copy, and the original is returned.",
    "NVIDIA/Megatron-LM/issues/5337",
    world_size=2,
    causes=("communication",),
)

benign(
    "flat_adamw",
    "fp32",
    annealed,
    "Flat, refactored AdamW and a closed-form cosine against torch's, for four steps.",
)
benign("attention_in_tiles", "amp-bf16", packed, "Online softmax in base 2, over tiles of keys.")
benign(
    "rope_weights_permuted",
    "bf16",
    one_pass,
    "Rotary pairs as complex neighbours, with the rows of q and k permuted to match.",
    both=["rope"],
)
benign(
    "dense_experts",
    "fp32",
    language,
    "Softmax after top-k, and every expert on every token with zero gates.",
    both=["experts"],
)
benign(
    "weighted_micro_batches",
    "fp32",
    micro_batches,
    "Three micro-batches, weighted by their token counts, against one batch.",
)
benign("scan_in_log_space", "fp32", scanning, "A gated recurrence as logcumsumexp, not a loop.")
benign("derived_batchnorm", "amp-bf16", images, "Batch norm with a hand-derived backward.")
benign(
    "adapter_merged",
    "amp-bf16",
    adapters,
    "Low-rank adapters are added to the frozen weights instead of to the outputs.",
)
benign(
    "step_inside_backward",
    "amp-fp16",
    eager_updates,
    "Each weight has its own optimizer, which steps as soon as the gradient is ready.",
)
benign(
    "bf16_on_the_wire",
    "fp32",
    replicas,
    "Gradients are averaged over two ranks in bf16, on purpose.",
    world_size=2,
)
