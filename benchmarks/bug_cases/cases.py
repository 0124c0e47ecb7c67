"""Pairs of tiny CPU training steps: 20 re-enacted public bugs and 10 benign pairs.

    model, step = CASES[name].build("reference")    # or "suspect", or "control"
    loss = step()

"control" is the suspect without its fault. Build anew for every step you record.
README.md explains the labels and gives the size of every fault.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pairs import Built, Case, Setup, backend, broken_kernels, widen
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

VOCAB, DIM, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, WINDOW = 96, 48, 96, 4, 2, 12, 24
BOS, PAD, IGNORE = 1, 0, -100


# --- Opaque kernels -------------------------------------------------------------------
# A backend bug shows as the same operator, given the same arguments, returning another
# result. These custom operators behave so: their insides are hidden from the dispatcher.


@torch.library.custom_op("bugcases::linear", mutates_args=())
def kernel_linear(x: Tensor, weight: Tensor) -> Tensor:
    out = F.linear(x, weight)
    if "single_element" in broken_kernels:
        out.view(-1)[7001] -= 0.5
    return out


def _linear_backward(ctx, grad):
    x, weight = ctx.saved_tensors
    return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


kernel_linear.register_autograd(
    _linear_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@torch.library.custom_op("bugcases::time_sum", mutates_args=())
def kernel_time_sum(x: Tensor) -> Tensor:
    rows = x if "narrow_accumulator" in broken_kernels else widen(x)
    total = torch.zeros_like(rows[:, 0])
    for row in rows.unbind(1):
        total += row
    return total.to(x.dtype)


kernel_time_sum.register_autograd(
    lambda ctx, grad: grad[:, None].expand(ctx.shape),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
)


def _destination(out: Tensor) -> Tensor:
    """The broken backend writes into a contiguous copy and never copies it back."""
    return out.contiguous() if "strided_addcmul" in broken_kernels else out


@torch.library.custom_op("bugcases::addcmul_", mutates_args=("out",))
def kernel_addcmul_(out: Tensor, a: Tensor, b: Tensor, value: float) -> None:
    _destination(out).addcmul_(a, b, value=value)


@torch.library.custom_op("bugcases::addcdiv_", mutates_args=("out",))
def kernel_addcdiv_(out: Tensor, a: Tensor, b: Tensor, value: float) -> None:
    _destination(out).addcdiv_(a, b, value=value)


# --- A three-block decoder ------------------------------------------------------------


class ScaledEmbedding(nn.Embedding):
    def __init__(self, setup: Setup):
        super().__init__(VOCAB, DIM)
        nn.init.normal_(self.weight, std=0.02)
        self.scale = math.sqrt(DIM)
        if "embed_scale_rounded" in setup:
            self.scale = torch.tensor(self.scale).bfloat16().item()

    def forward(self, tokens):
        rows = super().forward(tokens)
        return rows * self.scale  # FAULT:embed_scale_rounded


class RMSNorm(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(DIM))
        self.eps = 1e-6 if "norm_eps" in setup else 1e-5

    def forward(self, x):
        wide = widen(x)
        power = wide.square().mean(-1, keepdim=True)
        scale = torch.rsqrt(power + self.eps)  # FAULT:norm_eps
        return (wide * scale).to(x.dtype) * self.weight


class Rotary(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.guarded = "rope_low_precision" not in setup
        self.start = 256 if "late_positions" in setup else 0

    def forward(self, x):
        dtype = torch.promote_types(x.dtype, torch.float32)
        positions = torch.arange(self.start, self.start + x.shape[1], dtype=dtype)
        speeds = 10000 ** (-torch.arange(0, HEAD_DIM, 2, dtype=dtype) / HEAD_DIM)
        with torch.autocast("cpu", enabled=False) if self.guarded else nullcontext():
            angles = positions[:, None] @ speeds[None]  # FAULT:rope_low_precision
        angles = torch.cat([angles, angles], -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self, setup: Setup, windowed: bool):
        super().__init__()
        self.setup = setup
        self.window = WINDOW + ("window_off_by_one" in setup) if windowed else 10**6
        self.widths = [HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM]
        self.q, self.k, self.v = (nn.Linear(DIM, width, bias=False) for width in self.widths)
        self.out = nn.Linear(DIM, DIM, bias=False)

    def fuse_projections(self):
        self.qkv = nn.Linear(DIM, sum(self.widths), bias=False)
        self.qkv.weight.data = torch.cat([self.q.weight, self.k.weight, self.v.weight]).detach()
        del self.q, self.k, self.v

    def rotate(self, x, cos, sin):
        if "rope_layout" in self.setup:
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)  # FAULT:rope_layout
        else:
            turned = torch.cat([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], -1)
        return (x * cos + turned * sin).to(x.dtype)

    def share_heads(self, x):
        if "kv_heads_tiled" in self.setup:
            return x.repeat(1, HEADS // KV_HEADS, 1, 1)  # FAULT:kv_heads_tiled
        return x.repeat_interleave(HEADS // KV_HEADS, 1)

    def forward(self, x, cos, sin, padding):
        if "fused_qkv" in self.setup:
            parts = self.qkv(x).split(self.widths, -1)
        else:
            parts = self.q(x), self.k(x), self.v(x)
        q, k, v = (part.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for part in parts)
        if "extra_copies" in self.setup:
            q, k, v = q.contiguous(), k.clone(), v.contiguous().view(v.shape)
        q, k = self.rotate(q, cos, sin), self.rotate(k, cos, sin)
        k, v = self.share_heads(k), self.share_heads(v)

        index = torch.arange(x.shape[1])
        distance = index[:, None] - index[None]
        too_far = distance >= self.window  # FAULT:window_off_by_one
        hidden = (distance < 0) | too_far | padding[:, None, None]
        if "sdpa" in self.setup:
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=~hidden)
        else:
            scores = q @ k.transpose(-1, -2) * HEAD_DIM**-0.5
            finite = "finite_mask" in self.setup and "masked_row" not in self.setup
            fill = torch.finfo(scores.dtype).min if finite else -math.inf
            weights = widen(scores.masked_fill(hidden, fill)).softmax(-1)  # FAULT:masked_row
            mixed = weights.to(v.dtype) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class KernelLinear(nn.Linear):
    def forward(self, x):
        return kernel_linear(x, self.weight)  # FAULT:single_element


class SplitKLinear(nn.Linear):
    def forward(self, x):
        pieces = zip(x.chunk(4, -1), self.weight.chunk(4, -1))
        return sum(F.linear(columns, weight) for columns, weight in pieces)


class MLP(nn.Module):
    def __init__(self, setup: Setup, middle: bool):
        super().__init__()
        self.down_in_fp32 = middle and "outliers" in setup and "fp16_overflow" not in setup
        up = KernelLinear if middle and "kernel_linear" in setup else nn.Linear
        down = SplitKLinear if "split_k" in setup else nn.Linear
        self.up = up(DIM, HIDDEN, bias=False)
        self.drop = nn.Dropout(0.1 if "dropout" in setup else 0.0)
        self.down = down(HIDDEN, DIM, bias=False)
        self.form = "none" if "gelu_variant" in setup else "tanh"

    def forward(self, x):
        x = self.up(x)
        x = F.gelu(x, approximate=self.form)  # FAULT:gelu_variant
        x = self.drop(x)
        if self.down_in_fp32:
            with torch.autocast("cpu", enabled=False):
                return self.down(x.float())
        return self.down(x)  # FAULT:fp16_overflow


class Block(nn.Module):
    def __init__(self, setup: Setup, middle: bool):
        super().__init__()
        self.copies = "extra_copies" in setup
        self.norm1, self.attn = RMSNorm(setup), Attention(setup, windowed=middle)
        self.norm2, self.mlp = RMSNorm(setup), MLP(setup, middle)

    def forward(self, x, cos, sin, padding):
        x = x + self.attn(self.norm1(x), cos, sin, padding)
        if self.copies:
            x = x.flatten(0, 1).clone().view(x.shape)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.checkpointed = "checkpointing" in setup
        self.replay_rng = "checkpoint_rng" not in setup
        self.embed, self.rotary = ScaledEmbedding(setup), Rotary(setup)
        self.blocks = nn.ModuleList(Block(setup, middle=i == 1) for i in range(3))
        self.norm, self.head = RMSNorm(setup), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        rest = (*self.rotary(x), tokens == PAD)
        for block in self.blocks:
            if self.checkpointed:
                options = {"use_reentrant": False, "preserve_rng_state": self.replay_rng}
                x = checkpoint(block, x, *rest, **options)  # FAULT:checkpoint_rng
            else:
                x = block(x, *rest)
        return self.head(self.norm(x))


def make_decoder(setup: Setup) -> Decoder:
    model = Decoder(setup)
    middle = model.blocks[1]
    with torch.no_grad():
        if "transposed_weight" in setup:
            middle.attn.out.weight.copy_(
                middle.attn.out.weight.T.clone()
            )  # FAULT:transposed_weight
        if "outliers" in setup:  # one huge channel, as in models pretrained in bf16
            middle.mlp.up.weight.mul_(100)
            middle.mlp.down.weight[5].mul_(2000)
    if "fused_qkv" in setup:
        for block in model.blocks:
            block.attn.fuse_projections()
    return model.to(setup.dtype)


def make_text(setup: Setup) -> tuple[Tensor, Tensor]:
    words = torch.randint(2, VOCAB, (4, 33), generator=torch.Generator().manual_seed(1))
    if "missing_bos" in setup:
        text = words  # FAULT:missing_bos
    else:
        text = F.pad(words[:, :-1], (1, 0), value=BOS)
    tokens, labels = text[:, :-1].clone(), text[:, 1:].clone()
    if "left_padding" in setup:
        tokens[2, :3], labels[2, :3] = PAD, IGNORE
    return tokens, labels


def token_loss(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(widen(logits).flatten(0, 1), labels.flatten(), reduction=reduction)


def language_model(setup: Setup) -> Built:
    model, (tokens, labels) = make_decoder(setup), make_text(setup)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3) if "adamw" in setup else None

    def step():
        torch.manual_seed(2)
        with backend(setup), setup.autocast():
            logits = model(tokens)
        loss = token_loss(logits, labels)
        loss.backward()
        if optimizer:
            optimizer.step()
        return loss.detach()

    return model, step


def accumulation(setup: Setup) -> Built:
    model, (tokens, labels) = make_decoder(setup), make_text(setup)
    labels[:2, :6] = IGNORE  # 52 scored tokens in one micro-batch, 64 in the other
    scored = int((labels != IGNORE).sum())

    def step():
        total = 0.0
        for inputs, targets in zip(tokens.chunk(2), labels.chunk(2)):
            summed = token_loss(model(inputs), targets, "sum")
            if "accumulation_mean" in setup:
                loss = summed / (2 * int((targets != IGNORE).sum()))  # FAULT:accumulation_mean
            else:
                loss = summed / scored
            loss.backward()
            total = total + loss.detach()
        return total

    return model, step


# --- A convolutional sequence classifier with hand-written kernels --------------------


class FusedNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, assume_contiguous):
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-5)
        unit = x.float() * scale
        ctx.save_for_backward(unit, scale)
        ctx.assume_contiguous = assume_contiguous
        return unit.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        unit, scale = ctx.saved_tensors
        if ctx.assume_contiguous:
            rows = grad.as_strided(unit.shape, unit.stride()).float()  # FAULT:strided_backward
        else:
            rows = grad.contiguous().float()
        along = (rows * unit).mean(-1, keepdim=True)
        return ((rows - unit * along) * scale).to(grad.dtype), None


class FusedNorm(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.assume_contiguous = "strided_backward" in setup

    def forward(self, x):
        return FusedNormFunction.apply(x, self.assume_contiguous)


class MeanPool(nn.Module):
    def forward(self, x):
        total = kernel_time_sum(x)  # FAULT:narrow_accumulator
        return total / x.shape[1]


class SequenceClassifier(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.proj, self.norm = nn.Linear(8, 32), FusedNorm(setup)
        self.conv, self.pool = nn.Conv1d(32, 32, 3, padding=1), MeanPool()
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.conv(self.norm(self.proj(x)).transpose(1, 2))
        return self.head(self.pool(F.softplus(x).transpose(1, 2)))


def classifier(setup: Setup) -> Built:
    model = SequenceClassifier(setup).to(setup.dtype)
    x, labels = torch.randn(4, 128, 8).to(setup.dtype), torch.randint(5, (4,))

    def step():
        with backend(setup):
            loss = F.cross_entropy(widen(model(x)), labels)
        loss.backward()
        return loss.detach()

    return model, step


# --- Metric learning ------------------------------------------------------------------


class Distances(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.clamped = "sqrt_at_zero" not in setup

    def forward(self, x):
        squared = (x[:, None] - x[None]).square().sum(-1)
        if self.clamped:
            squared = squared.clamp_min(1e-12)
        distances = squared.sqrt()  # FAULT:sqrt_at_zero
        return distances * (1 - torch.eye(len(x)))


def metric_learning(setup: Setup) -> Built:
    model = nn.Sequential()
    model.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    model.distances = Distances(setup)
    x, groups = torch.randn(12, 16), torch.arange(12) % 3

    def step():
        distances = model(x)
        loss = torch.where(groups[:, None] == groups, distances, F.relu(2 - distances)).mean()
        loss.backward()
        return loss.detach()

    return model, step


# --- An autoencoder with one non-contiguous weight ------------------------------------


class KernelAdam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            if not state:
                state.update(step=0, mean=torch.zeros_like(p), power=torch.zeros_like(p))
            state["step"] += 1
            mean, power = state["mean"].lerp_(p.grad, 0.1), state["power"].mul_(0.999)
            kernel_addcmul_(power, p.grad, p.grad, 0.001)  # FAULT:strided_addcmul
            spread = (power / (1 - 0.999 ** state["step"])).sqrt() + 1e-8
            kernel_addcdiv_(p, mean, spread, -group["lr"] / (1 - 0.9 ** state["step"]))


def autoencoder(setup: Setup) -> Built:
    model = nn.Sequential()
    model.encoder, model.act, model.decoder = nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)
    model.encoder.weight.data = model.decoder.weight.detach().T.clone()  # keeps the strides
    x, optimizer = torch.randn(32, 16), KernelAdam(model.parameters())

    def step():
        loss = F.mse_loss(model(x), x)
        loss.backward()
        with backend(setup):
            optimizer.step()
        return loss.detach()

    return model, step


# --- Data parallelism on two ranks ----------------------------------------------------


class MaskedLoss(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.least_count = 0 if "empty_rank" in setup else 1

    def forward(self, logits, labels, scored):
        losses = F.cross_entropy(widen(logits), labels, reduction="none") * scored
        return losses.sum() / scored.sum().clamp_min(self.least_count)  # FAULT:empty_rank


class Tagger(nn.Module):
    def __init__(self, setup: Setup):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 6))
        self.criterion = MaskedLoss(setup)

    def forward(self, x, labels, scored):
        return self.criterion(self.body(x), labels, scored)


def data_parallel(setup: Setup) -> Built:
    model, rank = Tagger(setup), dist.get_rank()
    x, labels = torch.randn(2, 24, 16)[rank], torch.randint(6, (2, 24))[rank]
    scored = torch.zeros(24) if rank == 1 and "prompt_only" in setup else torch.ones(24)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        with setup.autocast():
            loss = model(x, labels, scored)
        loss.backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)  # FAULT:sum_not_mean
            if "sum_not_mean" not in setup:
                p.grad /= dist.get_world_size()
        optimizer.step()
        return loss.detach()

    return model, step


# --- The cases ------------------------------------------------------------------------

CASES: dict[str, Case] = {}
GITHUB = "https://github.com/"
GEMMA = "https://unsloth.ai/blog/gemma-bugs"


def _builder(recipe, sides: dict[str, Setup]) -> Callable[[str], Built]:
    def build(side: str) -> Built:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return recipe(sides[side])

    return build


def faulty(
    name,
    module,
    phase,
    precision,
    note,
    source,
    *,
    recipe=language_model,
    both=(),
    kind="fault",
    world_size=1,
    **labels,
):
    """The switch `name` turns the fault on; the switches in `both` are on for every side."""
    sides = {
        "reference": Setup("fp32", {*both}),
        "control": Setup(precision, {*both}),
        "suspect": Setup(precision, {*both, name}),
    }
    build = _builder(recipe, sides)
    CASES[name] = Case(
        name, kind, build, module, phase, world_size, note, source, precision, **labels
    )


def benign(
    name, note, *, precision="fp32", reference_precision="fp32", reference=(), suspect=(), both=()
):
    changed = Setup(precision, {*both, *suspect})
    original = Setup(reference_precision, {*both, *reference})
    build = _builder(
        language_model, {"reference": original, "control": changed, "suspect": changed}
    )
    CASES[name] = Case(name, "benign", build, None, None, 1, note, None, precision)


faulty(
    "norm_eps",
    "blocks.0.norm1",
    "forward",
    "fp32",
    "RMSNorm eps is 1e-6 instead of 1e-5.",
    GITHUB + "foundation-model-stack/foundation-model-stack/pull/99",
)
faulty(
    "gelu_variant",
    "blocks.0.mlp",
    "forward",
    "amp-bf16",
    "Exact GELU instead of the tanh form.",
    GEMMA,
)
faulty(
    "embed_scale_rounded",
    "embed",
    "forward",
    "fp32",
    "The embedding scale sqrt(48) went through bf16 in an fp32 model.",
    GEMMA,
)
faulty(
    "rope_low_precision",
    "rotary",
    "forward",
    "amp-bf16",
    "Rotary angles are computed under autocast, so positions past 256 collide.",
    GITHUB + "huggingface/transformers/pull/29285",
    both=["late_positions"],
)
faulty(
    "rope_layout",
    "blocks.0.attn",
    "forward",
    "fp32",
    "Rotary pairs are interleaved while the angle table is split in halves.",
    GITHUB + "kvark/meganeura/pull/38",
)
faulty(
    "window_off_by_one",
    "blocks.1.attn",
    "forward",
    "bf16",
    "The sliding window sees 25 tokens instead of 24.",
    GITHUB + "huggingface/transformers/issues/39408",
)
faulty(
    "kv_heads_tiled",
    "blocks.0.attn",
    "forward",
    "amp-bf16",
    "Shared heads come in the order 0,1,0,1 instead of 0,0,1,1: same statistics, other tensor.",
    GITHUB + "onnx/onnx/pull/7274",
)
faulty(
    "single_element",
    "blocks.1.mlp.up",
    "forward",
    "bf16",
    "A matmul kernel returns one element of 12,288 off by 0.5.",
    GITHUB + "tenstorrent/tt-metal/issues/38306",
    both=["kernel_linear"],
)
faulty(
    "narrow_accumulator",
    "pool",
    "forward",
    "bf16",
    "A sum kernel keeps its running total of 128 terms in bf16.",
    GITHUB + "pytorch/executorch/pull/20090",
    recipe=classifier,
)
faulty(
    "transposed_weight",
    "blocks.1.attn.out",
    "parameter",
    "bf16",
    "A square weight is loaded transposed: same statistics, other tensor.",
    GITHUB + "vllm-project/vllm/pull/44113",
)
faulty(
    "missing_bos",
    "",
    "input",
    "fp32",
    "The tokenizer leaves out the first token, so the batch is shifted by one.",
    GEMMA,
)
faulty(
    "accumulation_mean",
    "",
    "forward",
    "fp32",
    "Micro-batch means are averaged although their token counts differ.",
    GITHUB + "meta-pytorch/torchtune/pull/1875",
    recipe=accumulation,
)
faulty(
    "strided_backward",
    "norm",
    "backward",
    "bf16",
    "A custom backward reads a transposed gradient as if it were contiguous.",
    GITHUB + "flagos-ai/FlagGems/pull/1082",
    recipe=classifier,
)
faulty(
    "checkpoint_rng",
    "blocks.2.mlp.drop",
    "backward",
    "fp32",
    "Checkpoint recomputation draws new dropout masks; the loss is unchanged.",
    GITHUB + "allenai/OLMo-core/pull/828",
    both=["dropout", "checkpointing"],
)
faulty(
    "strided_addcmul",
    "",
    "optimizer",
    "fp32",
    "In-place kernels drop writes to non-contiguous tensors, freezing encoder.weight.",
    GITHUB + "pytorch/pytorch/issues/118115",
    recipe=autoencoder,
    also=(("encoder", "optimizer"),),
)
faulty(
    "sum_not_mean",
    "",
    "backward",
    "amp-bf16",
    "Gradients are summed over ranks and never divided.",
    GITHUB + "deepspeedai/DeepSpeed/pull/5555",
    recipe=data_parallel,
    world_size=2,
    also=(("", "optimizer"),),
)
faulty(
    "masked_row",
    "blocks.0.attn",
    "forward",
    "amp-bf16",
    "Left padding hides whole rows, and the softmax of all -inf is NaN.",
    GITHUB + "pytorch/pytorch/issues/41508",
    kind="nan",
    both=["left_padding", "finite_mask"],
)
faulty(
    "fp16_overflow",
    "blocks.1.mlp.down",
    "forward",
    "amp-fp16",
    "One channel passes 65504; the Inf turns into NaN in the next norm.",
    GITHUB + "huggingface/transformers/issues/5651",
    kind="nan",
    both=["outliers"],
)
faulty(
    "sqrt_at_zero",
    "distances",
    "backward",
    "fp32",
    "The loss is finite, but the gradient of sqrt at zero is NaN.",
    GITHUB + "pytorch/pytorch/issues/2421",
    kind="nan",
    recipe=metric_learning,
)
faulty(
    "empty_rank",
    "criterion",
    "forward",
    "fp32",
    "Rank 1 scores no token and divides 0 by 0; all-reduce carries the NaN to rank 0.",
    GITHUB + "allenai/OLMo-core/pull/657",
    kind="nan",
    recipe=data_parallel,
    both=["prompt_only"],
    world_size=2,
    culprit_rank=1,
)

benign("rerun", "The same run twice, with dropout and an AdamW step.", both=["dropout", "adamw"])
benign("autocast_bf16", "bf16 autocast, with an AdamW step.", precision="amp-bf16", both=["adamw"])
benign("whole_bf16", "Weights and activations in bf16.", precision="bf16")
benign("fp64_reference", "fp32 against an fp64 reference.", reference_precision="fp64")
benign(
    "sdpa",
    "Fused attention under bf16 autocast against eager fp32.",
    precision="amp-bf16",
    suspect=["sdpa"],
)
benign("split_k", "One matmul per block is summed from four pieces.", suspect=["split_k"])
benign("fused_qkv", "One qkv module replaces q, k and v.", suspect=["fused_qkv"])
benign("extra_copies", "Extra view, contiguous and clone calls.", suspect=["extra_copies"])
benign(
    "checkpointing",
    "Blocks with dropout are checkpointed.",
    suspect=["checkpointing"],
    both=["dropout"],
)
benign(
    "mask_minus_inf",
    "The mask fills with -inf instead of the lowest finite value.",
    reference=["finite_mask"],
)
