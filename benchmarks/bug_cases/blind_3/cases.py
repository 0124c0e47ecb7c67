"""Pairs of tiny CPU training runs: 20 re-enacted public bugs and 10 healthy rewrites.

The labels are model-labelled. All is in one file, since score.py looks for the marks only here.
"""

import copy
import math

import torch
import torch.nn.functional as F
from pairs import CASES as CASES
from pairs import Built, Setup, backend, benign, broken_kernels, faulty, widen
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

VOCAB, DIM, HIDDEN, HEAD_DIM, END, IGNORED = 80, 32, 40, 8, 0, -100


def gradients(model: nn.Module, setup: Setup, batch: tuple, scale: float = 1.0) -> Tensor:
    """Runs forward and backward. Every model returns its loss."""
    with backend(setup):
        with setup.autocast():
            loss = model(*batch)
        (loss if scale == 1 else loss * scale).backward()
    return loss.detach()


def train(model, setup: Setup, batches: list, optimizer, load=None, after=None) -> Built:
    """One update per batch. `load` prepares a batch, and `after` follows the first update."""

    def step():
        torch.manual_seed(1)
        for number, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = gradients(model, setup, load(batch) if load else batch)
            optimizer.step()
            if after and number == 0:
                after()
        return loss

    return model, step


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def validate(model: nn.Module, setup: Setup, batch: tuple) -> Tensor:
    model.eval()
    with torch.no_grad(), setup.autocast():
        return model(*batch)


# --- Optimizers -----------------------------------------------------------------------


class WideAdam(torch.optim.Optimizer):
    """Adam whose moments are at least fp32, whatever the weights are."""

    def __init__(self, parameters, setup: Setup):
        super().__init__(parameters, {"lr": 4e-3})
        self.setup = setup

    def load_state_dict(self, saved: dict):
        super().load_state_dict(saved)  # FAULT:moments_narrowed
        if "moments_narrowed" not in self.setup:
            for number, p in enumerate(self.param_groups[0]["params"]):
                self.state[p] = saved["state"][number]

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state, grad = self.state[p], widen(p.grad)
            if not state:
                state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
            state["step"] += 1
            mean = state["mean"].mul_(0.9).add_(grad, alpha=0.1)
            square = state["square"].mul_(0.99).addcmul_(grad, grad, value=0.01)
            square = square / (1 - 0.99 ** state["step"])
            if "eps_after_rsqrt" in self.setup:
                inverse = square.rsqrt() + 1e-8  # FAULT:eps_after_rsqrt
            else:
                inverse = (square.sqrt() + 1e-8).reciprocal()
            p.sub_(mean * inverse, alpha=group["lr"] / (1 - 0.9 ** state["step"]))


class NesterovAdam(torch.optim.Optimizer):
    def __init__(self, parameters, setup: Setup):
        super().__init__(parameters, {"lr": 2e-3})
        self.twice, self.count, self.product = "momentum_counted_twice" in setup, 0, 1.0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.count += 1
        now, coming = (0.9 - 0.45 * 0.96 ** (0.004 * t) for t in (self.count, self.count + 1))
        self.product *= now
        ahead = self.product * coming * (now if self.twice else 1)
        of_grad = group["lr"] * (1 - now) / (1 - self.product)
        of_mean = group["lr"] * coming / (1 - ahead)
        for p in group["params"]:
            state = self.state[p]
            if not state:
                state.update(mean=torch.zeros_like(p), square=torch.zeros_like(p))
            state["mean"].lerp_(p.grad, 0.1)
            state["square"].lerp_(p.grad.square(), 0.001)
            size = (state["square"] / (1 - 0.999**self.count)).sqrt() + 1e-8
            p.addcdiv_(p.grad, size, value=-of_grad)
            p.addcdiv_(state["mean"], size, value=-of_mean)  # FAULT:momentum_counted_twice


# --- A two-block decoder --------------------------------------------------------------


class RMSNorm(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.builtin, self.weight = "builtin_norm" in setup, nn.Parameter(torch.rand(DIM) + 0.5)

    def forward(self, x):
        if self.builtin:
            return F.rms_norm(x, (DIM,), self.weight, 1e-6)
        wide = widen(x)
        return self.weight * (wide / (wide.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)


class Adapted(nn.Module):
    """A frozen matrix plus a low-rank one; with "dora", each row's length is learnt apart."""

    def __init__(self, base: nn.Linear, setup: Setup):
        super().__init__()
        self.weight, self.magnitude = base.weight, None
        self.down = nn.Parameter(torch.randn(4, DIM) * 0.2)
        self.up = nn.Parameter(torch.randn(DIM, 4) * 0.05)
        if "dora" in setup:
            lengths = (self.weight + self.up @ self.down).detach().norm(dim=1)
            self.magnitude = nn.Parameter(lengths, "magnitudes_frozen" not in setup)

    def forward(self, x):
        y = F.linear(x, self.weight) + F.linear(F.linear(x, self.down), self.up)
        if self.magnitude is None:
            return y
        lengths = (self.weight + self.up @ self.down).detach().norm(dim=1)
        return y * (self.magnitude / lengths)  # FAULT:magnitudes_frozen


class Attention(nn.Module):
    """Four query heads that share two heads of keys and values."""

    def __init__(self, setup: Setup):
        super().__init__()
        self.setup, self.rate = setup, 0.1 if "dropout" in setup else 0.0
        self.q, self.kv, self.out = (nn.Linear(DIM, DIM, bias=False) for _ in range(3))

    def forward(self, x):
        batch, length, _ = x.shape
        q = self.q(x).view(batch, length, 4, HEAD_DIM).transpose(1, 2)
        k, v = self.kv(x).view(batch, length, 4, HEAD_DIM).transpose(1, 2).chunk(2, 1)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        if "query_groups_folded" in self.setup:
            q, future = q.reshape(batch, 2, 2 * length, HEAD_DIM), future.repeat(2, 1)
        else:
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = (q @ k.mT * HEAD_DIM**-0.5).masked_fill(future, -math.inf)
        shares = widen(scores).softmax(-1)
        if not self.training and "dropout_stays_off" in self.setup:
            self.rate = 0.0
        shares = F.dropout(shares, self.rate, self.training)  # FAULT:dropout_stays_off
        mixed = (shares.to(v.dtype) @ v).view(batch, 4, length, HEAD_DIM)
        return self.out(mixed.transpose(1, 2).flatten(2))


@torch.library.custom_op("gatecases::swiglu", mutates_args=())
def swiglu(both: Tensor) -> Tensor:
    gate, value = widen(both).chunk(2, -1)
    return (F.silu(gate) * value).to(both.dtype)


@torch.library.custom_op("gatecases::swiglu_backward", mutates_args=())
def swiglu_backward(grad: Tensor, both: Tensor) -> Tensor:
    (gate, value), grad = widen(both).chunk(2, -1), widen(grad)
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    rows = torch.cat([grad * value * slope, grad * F.silu(gate)], -1).flatten(0, -2)
    if "rows_stored_on_first" in broken_kernels:
        rows = F.pad(rows[-1:], (0, 0, 0, len(rows) - 1))
    return rows.view_as(both).to(both.dtype)


def _swiglu_backward(ctx, grad):
    return swiglu_backward(grad, *ctx.saved_tensors)  # FAULT:rows_stored_on_first


swiglu.register_autograd(
    _swiglu_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class GatedMLP(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.setup = setup
        self.up, self.down = nn.Linear(DIM, 2 * HIDDEN), nn.Linear(HIDDEN, DIM)

    def piece(self, x):
        if "gate_kernel" in self.setup:
            return self.down(swiglu(self.up(x)))
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)

    def forward(self, x):
        if "mlp_in_tiles" in self.setup:
            return torch.cat([self.piece(tile) for tile in x.chunk(3, 1)], 1)
        return self.piece(x)


class Router(nn.Linear):
    def __init__(self, setup: Setup):
        super().__init__(DIM, 4, bias=False)
        self.returns_shares = "router_softmax_twice" in setup

    def forward(self, x):
        logits = widen(super().forward(x))
        shares = logits.softmax(-1)  # FAULT:router_softmax_twice
        top, chosen = shares.topk(2)
        gates = torch.zeros_like(shares).scatter(-1, chosen, top / top.sum(-1, keepdim=True))
        return gates, shares if self.returns_shares else logits


class Mixture(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.router, self.penalty = Router(setup), None
        self.experts = nn.ModuleList(GatedMLP(setup) for _ in range(4))

    def forward(self, x):
        gates, logits = self.router(x)
        load = (gates > 0).to(logits.dtype).mean((0, 1))
        self.penalty = 4 * (load * logits.softmax(-1).mean((0, 1))).sum()
        outputs = torch.stack([expert(x) for expert in self.experts], -1)
        return (outputs * gates[..., None, :]).sum(-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.norm1, self.attn, self.norm2 = RMSNorm(setup), Attention(setup), RMSNorm(setup)
        self.mlp = Mixture(setup) if "mixture" in setup else GatedMLP(setup)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.setup = setup
        self.embed, self.places = nn.Embedding(VOCAB, DIM), nn.Embedding(16, DIM)
        self.blocks = nn.ModuleList(Block(setup) for _ in range(2))
        self.norm, self.head = RMSNorm(setup), nn.Linear(DIM, VOCAB, bias=False)
        for table in (self.embed, self.places):
            nn.init.normal_(table.weight, std=0.2)

    def logits(self, tokens):
        x = self.embed(tokens) + self.places(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            if "checkpointed" in self.setup:
                old = "checkpoint_cuts_adapters" in self.setup
                x = checkpoint(block, x, use_reentrant=old)  # FAULT:checkpoint_cuts_adapters
            else:
                x = block(x)
        x = self.norm(x)
        return self.head(x)  # FAULT:tie_lost_on_meta

    def forward(self, tokens, labels):
        loss = F.cross_entropy(widen(self.logits(tokens)).flatten(0, 1), labels.flatten())
        if "mixture" in self.setup:
            loss = loss + 0.01 * sum(block.mlp.penalty for block in self.blocks)
        return loss


def text(count: int) -> list[tuple[Tensor, Tensor]]:
    words = torch.randint(1, VOCAB, (count, 4, 13))
    return [(rows[:, :-1].clone(), rows[:, 1:].clone()) for rows in words]


def adamw(model: nn.Module, setup: Setup) -> torch.optim.AdamW:
    return torch.optim.AdamW(trainable(model), lr=1e-3, fused="fused_adamw" in setup or None)


def language(setup: Setup) -> Built:
    model = Decoder(setup).to(setup.dtype)
    return train(model, setup, text(3), adamw(model, setup))


def one_pass(setup: Setup) -> Built:
    model, (batch,) = Decoder(setup).to(setup.dtype), text(1)
    return model, lambda: gradients(model, setup, batch)


def validated_language(setup: Setup) -> Built:
    model, (held_out, *batches) = Decoder(setup).to(setup.dtype), text(4)

    def after():
        validate(model, setup, held_out)
        model.train()

    return train(model, setup, batches, adamw(model, setup), after=after)


def adapters(setup: Setup) -> Built:
    model = Decoder(setup).requires_grad_(False)
    model.head.requires_grad_()
    for block in model.blocks:
        block.attn.out = Adapted(block.attn.out, setup)
    return train(model.to(setup.dtype), setup, text(3), adamw(model, setup))


def tied(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), text(3)
    model.head.weight = model.embed.weight
    if "meta_device" in setup:
        saved = copy.deepcopy(model.state_dict())
        model.to("meta").to_empty(device="cpu")
        if "tie_lost_on_meta" not in setup:
            model.head.weight = model.embed.weight
        model.load_state_dict(saved)
    return train(model, setup, batches, adamw(model, setup))


def documents(setup: Setup) -> Built:
    """Rows of unequal length, padded with the token that also ends each of them."""
    model = Decoder(setup).to(setup.dtype)
    batches = [
        [F.pad(torch.randint(1, VOCAB, (n,)), (0, 1), value=END) for n in lengths]
        for lengths in torch.randint(5, 14, (3, 4)).tolist()
    ]

    def collate(rows):
        words = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=END)
        if "padded_to_multiple" in setup:
            words = F.pad(words, (0, -(words.shape[1] - 1) % 8), value=END)
        if "end_token_unscored" in setup:
            padding = words == END  # FAULT:end_token_unscored
        else:
            padding = torch.arange(words.shape[1]) >= torch.tensor([[len(row)] for row in rows])
        return words[:, :-1], words.masked_fill(padding, IGNORED)[:, 1:]

    return train(model, setup, batches, adamw(model, setup), load=collate)


def decay_groups(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), text(3)
    spared = ("bias", "LayerNorm.weight" if "gains_decayed" in setup else "norm")
    groups = [{"params": [], "weight_decay": decay} for decay in (0.1, 0.0)]
    for name, p in model.named_parameters():
        groups[any(part in name for part in spared)]["params"].append(p)
    optimizer = torch.optim.AdamW(groups, lr=1e-3)

    def step():
        for batch in batches:
            optimizer.zero_grad()
            loss = gradients(model, setup, batch)
            optimizer.step()  # FAULT:gains_decayed
        return loss

    return model, step


def wide_moments(setup: Setup) -> Built:
    model = Decoder(setup).to(torch.bfloat16 if "bf16_weights" in setup else setup.dtype)
    optimizer = WideAdam(model.parameters(), setup)

    def resume():
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    return train(model, setup, text(3), optimizer, after=resume if "resumed" in setup else None)


def clipped(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), text(3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def clip(parameters, limit):
        if "clipping_exhausted" not in setup:
            parameters = list(parameters)
        total = nn.utils.get_total_norm([p.grad for p in parameters])
        nn.utils.clip_grads_with_norm_(parameters, limit, total)  # FAULT:clipping_exhausted

    def step():
        for batch in batches:
            optimizer.zero_grad()
            loss = gradients(model, setup, batch)
            clip(model.parameters(), 1.0)
            optimizer.step()
        return loss

    return model, step


def accumulated(setup: Setup) -> Built:
    model, batches = Decoder(setup).to(setup.dtype), text(6)
    optimizer, late = adamw(model, setup), "averaged_afterwards" in setup

    def offload(held):
        for p, total in held.items():
            if "offload_keeps_last" in setup:
                total.copy_(p.grad)  # FAULT:offload_keeps_last
            else:
                total.add_(p.grad)
            p.grad = None

    def step():
        for start in (0, 3):
            optimizer.zero_grad()
            held = {p: torch.zeros_like(p) for p in model.parameters() if "offloaded" in setup}
            for batch in batches[start : start + 3]:
                loss = gradients(model, setup, batch, 1 if late else 1 / 3)
                offload(held)
            for p, total in held.items():
                p.grad = total
            if late:
                for p in model.parameters():
                    p.grad.div_(3)
            optimizer.step()
        return loss

    return model, step


# --- Learning from rewards and preferences --------------------------------------------


class LogProbabilities(nn.Module):
    def __init__(self, setup: Setup, temperature: float):
        super().__init__()
        self.setup, self.temperature = setup, temperature

    def forward(self, logits, words):
        logits = widen(logits)
        if "temperature_left_out" not in self.setup:
            logits = logits / self.temperature
        if "picked_logits" in self.setup:
            return logits.gather(-1, words[..., None])[..., 0] - logits.logsumexp(-1)
        table = logits.log_softmax(-1)  # FAULT:temperature_left_out
        return table.gather(-1, words[..., None])[..., 0]


class Policy(Decoder):
    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.scorer = LogProbabilities(setup, 0.9)

    def forward(self, tokens, words, rewards):
        scores = self.scorer(self.logits(tokens), words)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        return -(advantages[:, None] * scores).mean()


def rewarded(setup: Setup) -> Built:
    model = Policy(setup).to(setup.dtype)
    batches = [(*batch, torch.rand(4)) for batch in text(3)]
    return train(model, setup, batches, adamw(model, setup))


class LogOdds(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.naive = "odds_of_certainty" in setup

    def forward(self, scores):
        if self.naive:
            return scores - torch.log1p(-scores.exp())  # FAULT:odds_of_certainty
        scores = widen(scores)
        return scores - (-scores.expm1()).log()


class Preference(Decoder):
    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.scorer, self.odds = LogProbabilities(setup, 1.0), LogOdds(setup)

    def score(self, rows):
        """The mean log-probability of each row's last two words."""
        logits = self.logits(rows[:, :-1])[:, -2:]
        return self.scorer(logits, rows[:, -2:]).mean(1).to(logits.dtype)

    def forward(self, chosen, rejected):
        if "pairs_in_one_batch" in self.setup:
            good, bad = self.score(torch.cat([chosen, rejected])).chunk(2)
        else:
            good, bad = self.score(chosen), self.score(rejected)
        margin = self.odds(good) - self.odds(bad)
        return -(widen(good) + 0.1 * F.logsigmoid(widen(margin))).mean()


def preferences(setup: Setup) -> Built:
    model, pairs = Preference(setup), []
    for chosen, other in text(3):
        pairs.append((chosen, torch.cat([chosen[:, :-2], other[:, :2]], 1)))
    if "confident" in setup:  # an earlier stage has taught the last batch's answers
        teacher = torch.optim.Adam(model.parameters(), lr=0.02)
        for _ in range(25):
            teacher.zero_grad()
            (-model.score(pairs[-1][0]).mean()).backward()
            teacher.step()
        model.zero_grad()
    model.to(setup.dtype)
    return train(model, setup, pairs, torch.optim.SGD(model.parameters(), lr=0.01))


# --- An image classifier --------------------------------------------------------------


class Classifier(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.setup = setup
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.conv, self.head = nn.Conv2d(8, 12, 3, stride=2), nn.Linear(12, 6)
        self.norm.running_mean.normal_(std=0.1)
        self.norm.running_var.uniform_(0.25, 0.45)

    def forward(self, x, labels, share=None):
        if "frozen_norm_folded" in self.setup:
            gain = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
            shift = self.norm.bias - gain * self.norm.running_mean
            x = F.conv2d(x, self.stem.weight * gain[:, None, None, None], shift, padding=1)
        else:
            x = self.norm(self.stem(x))  # FAULT:frozen_norm_woken
        logits = widen(self.head(F.relu(self.conv(F.relu(x))).mean((2, 3))))
        if share is None:
            return F.cross_entropy(logits, labels)
        if "mixed_losses" in self.setup:
            own, other = F.cross_entropy(logits, labels), F.cross_entropy(logits, labels.flip(0))
            return share * own + (1 - share) * other
        targets = F.one_hot(labels, 6).to(logits.dtype)
        return F.cross_entropy(logits, share * targets + (1 - share) * targets.flip(0))


def pictures(setup: Setup, count: int) -> list[tuple[Tensor, Tensor]]:
    return [
        (torch.randn(8, 3, 10, 10).to(setup.dtype), torch.randint(6, (8,))) for _ in range(count)
    ]


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(trainable(model), lr=0.05, momentum=0.9, weight_decay=1e-4)


def nesterov(setup: Setup) -> Built:
    model = Classifier(setup).to(setup.dtype)
    return train(model, setup, pictures(setup, 3), NesterovAdam(model.parameters(), setup))


def frozen_norm(setup: Setup) -> Built:
    model, (held_out, *batches) = Classifier(setup).to(setup.dtype), pictures(setup, 4)
    model.norm.requires_grad_(False).eval()

    def after():
        modes = {module: module.training for module in model.modules()}
        validate(model, setup, held_out)
        if "frozen_norm_woken" in setup:
            model.train()
        else:
            for module, mode in modes.items():
                module.training = mode

    return train(model, setup, batches, sgd(model), after=after)


def mixup(setup: Setup) -> Built:
    model = Classifier(setup).to(setup.dtype)
    batches = [(*b, share) for b, share in zip(pictures(setup, 3), (0.85, 0.4, 0.7), strict=True)]

    def mix(batch):
        x, labels, share = batch
        if "mixup_flips_late" in setup:
            x.mul_(share).add_(x.flip(0), alpha=1 - share)  # FAULT:mixup_flips_late
        else:
            partners = x.flip(0)
            x.mul_(share).add_(partners, alpha=1 - share)
        return x, labels, share

    return train(model, setup, batches, sgd(model), load=mix)


def two_epochs(setup: Setup) -> Built:
    model, stored = Classifier(setup).to(setup.dtype), pictures(setup, 2)

    def augment(number):
        x, labels = stored[number]
        if "stored_images_altered" not in setup:
            x = x.clone()
        top, left = torch.randint(8, (2,)).tolist()
        x[..., top : top + 3, left : left + 3] = 0  # FAULT:stored_images_altered
        return x, labels

    return train(model, setup, [0, 1, 0, 1], sgd(model), load=augment)


# --- A diffusion model that predicts velocities ---------------------------------------


class Clock(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.rounds = "timesteps_rounded" in setup

    def forward(self, times, dtype):
        if self.rounds:
            times = times.to(dtype)  # FAULT:timesteps_rounded
        angles = times.float()[:, None] * 1e4 ** -(torch.arange(16) / 16)
        return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


class WeightedError(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.early = "snr_raised_early" in setup

    def forward(self, predicted, target, snr):
        capped = (snr + 1 if self.early else snr).clamp(max=5)  # FAULT:snr_raised_early
        errors = (widen(predicted) - target).square().mean((1, 2))
        return (capped / (snr + 1) * errors).mean()


class Diffusion(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.clock, self.time = Clock(setup), nn.Linear(32, 16)
        self.stem, self.out = nn.Conv1d(4, 16, 3, padding=1), nn.Conv1d(16, 4, 3, padding=1)
        self.norm, self.criterion = nn.GroupNorm(4, 16), WeightedError(setup)

    def forward(self, clean, noise, times):
        angle, dtype = ((times + 1) * (math.pi / 2004))[:, None, None], self.stem.weight.dtype
        signal, spread = angle.cos(), angle.sin()
        x = self.stem((signal * clean + spread * noise).to(dtype))
        x = x + self.time(self.clock(times, dtype))[..., None]
        predicted = self.out(F.silu(self.norm(x)))
        snr = (signal / spread).square().flatten()
        return self.criterion(predicted, signal * noise - spread * clean, snr)


def diffusion(setup: Setup) -> Built:
    model = Diffusion(setup).to(setup.dtype)
    batches = [(*torch.randn(2, 8, 4, 12), torch.randint(1000, (8,))) for _ in range(3)]
    return train(model, setup, batches, sgd(model))


# --- The cases ------------------------------------------------------------------------

ADAPTERS = ("blocks.1.attn.out", "blocks.0.attn.out")

faulty(
    "router_softmax_twice",
    "blocks.0.mlp.router",
    "forward",
    "fp32",
    language,
    "The router hands on probabilities as logits, and the balancing loss takes their softmax.",
    "huggingface/transformers/issues/45120",
    both=["mixture"],
    causes=("other code",),
    also=(("blocks.0.mlp", "forward"),),
)
faulty(
    "snr_raised_early",
    "criterion",
    "forward",
    "amp-bf16",
    diffusion,
    "The loss weight adds one to the signal-to-noise ratio in its numerator too.",
    "huggingface/diffusers/issues/5654",
    causes=("other code",),
)
faulty(
    "timesteps_rounded",
    "clock",
    "forward",
    "bf16",
    diffusion,
    "Timesteps of up to 1000 pass through bf16 before their sines are taken.",
    "modelscope/DiffSynth-Studio/pull/1025",
    causes=("precision", "other code"),
)
faulty(
    "temperature_left_out",
    "scorer",
    "forward",
    "amp-bf16",
    rewarded,
    "Log-probabilities leave out the sampling temperature of 0.9.",
    "huggingface/trl/pull/3029",
    causes=("other code", "constant factor"),
)
faulty(
    "dropout_stays_off",
    "blocks.0.attn",
    "forward",
    "amp-bf16",
    validated_language,
    "A validation pass after step 0 sets attention's dropout rate to zero for good.",
    "NVIDIA/Megatron-LM/pull/411",
    both=["dropout"],
    causes=("setting", "other code"),
)
faulty(
    "frozen_norm_woken",
    "norm",
    "forward",
    "amp-bf16",
    frozen_norm,
    "After validation all modules go to training mode, the frozen batch norm among them.",
    "Lightning-AI/pytorch-lightning/pull/18951",
    causes=("setting", "training mode"),
)
faulty(
    "tie_lost_on_meta",
    "head",
    "parameter",
    "fp32",
    tied,
    "Leaving the meta device gives head and embedding equal but separate weights.",
    "huggingface/accelerate/pull/3154",
    changed=["meta_device"],
    causes=("aliasing", "tied weights"),
    also=(("embed", "parameter"), ("embed", "backward"), ("head", "backward")),
)
faulty(
    "moments_narrowed",
    "",
    "optimizer",
    "bf16",
    wide_moments,
    "Loading the state after step 0 casts fp32 moments to bf16. All sides have bf16 weights.",
    "pytorch/pytorch/issues/43706",
    both=["bf16_weights"],
    changed=["resumed"],
    causes=("precision", "lost state"),
    also=(("embed", "optimizer"),),
)
faulty(
    "rows_stored_on_first",
    "blocks.1.mlp",
    "backward",
    "bf16",
    one_pass,
    "A SwiGLU backward kernel stores every row's gradient in row 0; the others stay zero.",
    "ByteDance-Seed/Triton-distributed/issues/180",
    changed=["gate_kernel"],
    causes=("operator",),
)
faulty(
    "checkpoint_cuts_adapters",
    "blocks.1",
    "backward",
    "amp-bf16",
    adapters,
    "Reentrant checkpoints get inputs that need no gradient, so the adapters in them get none.",
    "huggingface/transformers/issues/26221",
    changed=["checkpointed"],
    causes=("requires_grad",),
    also=(
        ("", "forward"),
        ("", "backward"),
        ("blocks.0", "forward"),
        ("blocks.0", "backward"),
        *((name, phase) for name in ADAPTERS for phase in ("forward", "backward")),
    ),
)
faulty(
    "magnitudes_frozen",
    "blocks.1.attn.out",
    "backward",
    "fp32",
    adapters,
    "DoRA's magnitudes are not trainable.",
    "meta-pytorch/torchtune/issues/2250",
    both=["dora"],
    causes=("requires_grad",),
    also=(("blocks.0.attn.out", "backward"), *((name, "parameter") for name in ADAPTERS)),
)
faulty(
    "offload_keeps_last",
    "",
    "backward",
    "fp32",
    accumulated,
    "Each micro-batch's gradients replace the offloaded sum instead of joining it.",
    "deepspeedai/DeepSpeed/pull/7981",
    changed=["offloaded"],
    causes=("accumulation", "other code"),
    also=(("", "optimizer"), ("embed", "optimizer")),
)
faulty(
    "gains_decayed",
    "",
    "optimizer",
    "amp-bf16",
    decay_groups,
    "The name that should spare the norms from weight decay matches none of them.",
    "deepspeedai/DeepSpeedExamples/pull/755",
    causes=("setting",),
    also=(("blocks.0.norm1", "optimizer"),),
)
faulty(
    "clipping_exhausted",
    "",
    "optimizer",
    "amp-bf16",
    clipped,
    "Taking the norm uses up the generator of parameters, so nothing is clipped.",
    "pytorch/torchtitan/pull/1258",
    causes=("clipping", "constant factor"),
    also=(("", "backward"), ("embed", "optimizer")),
)
faulty(
    "momentum_counted_twice",
    "",
    "optimizer",
    "fp32",
    nesterov,
    "NAdam's bias correction holds the current momentum twice.",
    "pytorch/pytorch/pull/92699",
    causes=("update rule", "setting", "constant factor"),
    also=(("stem", "optimizer"),),
)
faulty(
    "end_token_unscored",
    "",
    "input",
    "amp-bf16",
    documents,
    "Padding is found by its value, so the end token that shares it is never a label.",
    "huggingface/transformers/issues/23530",
    causes=("input data", "other code"),
)
faulty(
    "mixup_flips_late",
    "",
    "input",
    "bf16",
    mixup,
    "Mixup scales the batch in place before it takes the flipped partners.",
    "huggingface/pytorch-image-models/issues/50",
    causes=("input data", "aliasing", "other code"),
)
faulty(
    "stored_images_altered",
    "",
    "input",
    "fp32",
    two_epochs,
    "Augmentation writes into the stored images, which come round again in step 2.",
    "facebookresearch/pycls/pull/21",
    causes=("input data", "aliasing"),
)
faulty(
    "odds_of_certainty",
    "odds",
    "forward",
    "bf16",
    preferences,
    "In step 2 a probability rounds to one: its log-odds are Inf and the gradients NaN.",
    "huggingface/trl/issues/2564",
    both=["confident"],
    kind="nan",
    also=(("odds", "backward"),),
)
faulty(
    "eps_after_rsqrt",
    "",
    "optimizer",
    "fp32",
    wide_moments,
    "Epsilon is added after the inverse root, so unused embedding rows get 0 * Inf.",
    "kozistr/pytorch_optimizer/issues/480",
    kind="nan",
    also=(("embed", "optimizer"),),
)

benign("fused_adamw", "fp32", language, "AdamW with fused=True, for three steps.")
benign("builtin_norm", "bf16", one_pass, "F.rms_norm replaces a written-out norm.")
benign(
    "query_groups_folded",
    "amp-bf16",
    language,
    "Query heads that share keys are stacked along time, so keys and values are not repeated.",
)
benign("mlp_in_tiles", "bf16", one_pass, "The MLP runs on three pieces of the sequence in turn.")
benign("padded_to_multiple", "fp32", documents, "Batches are padded to a multiple of 8 tokens.")
benign(
    "averaged_afterwards",
    "amp-bf16",
    accumulated,
    "The sum of three micro-batches' gradients is divided by three, instead of each loss.",
)
benign(
    "picked_logits",
    "amp-bf16",
    rewarded,
    "The picked logit minus logsumexp, instead of a whole log-softmax.",
)
benign(
    "pairs_in_one_batch", "fp32", preferences, "Chosen and rejected answers share one forward pass."
)
benign(
    "frozen_norm_folded",
    "fp32",
    frozen_norm,
    "A frozen batch norm is folded into the convolution before it.",
)
benign("mixed_losses", "amp-bf16", mixup, "Mixup blends two losses instead of two targets.")
