"""Trains a Llama and a ResNet on either stand-in, with the kernels that users patch in."""

import contextlib
from unittest import mock

import torch
import transformers
from transformers.models.llama import modeling_llama as llama

import trainprobe
from support.stand_in_device import DEV
from support.vendors import kernels
from support.vendors.ascend import ascend, causal_mask, npu
from support.vendors.cuda import EngineRMSNorm, FlashAttnFunc, FusedAttnFunc, cuda


def _attention(kernel):
    def attend(module, q, k, v, mask, dropout, scaling, **_):
        return kernel(*(x.transpose(1, 2) for x in (q, k, v)), dropout, scaling, True), None

    return mock.patch.dict(llama.ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=attend)


def _npu_attention(q, k, v, dropout, scale, causal):
    options = {"scale": scale, "keep_prob": 1 - dropout, "sparse_mode": 3}
    return npu.npu_fusion_attention(
        q, k, v, q.shape[2], "BSND", atten_mask=causal_mask(q), **options
    )[0]


def _norm(kernel):
    def forward(self, x):
        return kernel(x, self.weight, self.variance_epsilon)

    return mock.patch.object(llama.LlamaRMSNorm, "forward", forward)


def _rotary(q, k, cos, sin):
    return [npu.npu_rotary_mul(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (q, k)]


def _mlp(self, x):
    return self.down_proj(npu.npu_swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1)))


STACKS = {
    "cpu": lambda: [],
    "cuda": lambda: [cuda()],
    "flash-attn": lambda: [cuda(), _attention(lambda *args: FlashAttnFunc.apply(*args))],
    "transformer engine": lambda: [
        cuda(),
        _attention(lambda *args: FusedAttnFunc.apply(*args)),
        _norm(EngineRMSNorm.apply),
    ],
    "ascend": lambda: [ascend()],
    "fused ascend": lambda: [
        ascend(),
        _attention(_npu_attention),
        _norm(lambda *args: npu.npu_rms_norm(*args)[0]),
        mock.patch.object(llama, "apply_rotary_pos_emb", _rotary),
        mock.patch.object(llama.LlamaMLP, "forward", _mlp),
    ],
}


def _llama(attention_dropout=0.0):
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        attention_dropout=attention_dropout,
        use_cache=False,
    )
    batches = [dict.fromkeys(("input_ids", "labels"), x) for x in torch.randint(96, (3, 2, 24))]
    model = transformers.LlamaForCausalLM(config)
    return model, batches, lambda weights: torch.optim.AdamW(weights, 1e-3)


def _resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10
    )
    batches = [
        {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(10, (8,))}
        for _ in range(3)
    ]
    model = transformers.ResNetForImageClassification(config)
    return model, batches, lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9)


MODELS = {"llama": _llama, "llama with dropout": lambda: _llama(0.1), "resnet": _resnet}


def record(folder, name, stack, dtype="float32", steps=2, faults=(), seed=0, **options):
    torch.manual_seed(seed)
    model, batches, make_optimizer = MODELS[name]()
    device = "cpu" if stack == "cpu" else DEV

    def moved(x):
        return (x.to(getattr(torch, dtype)) if x.is_floating_point() else x).to(device)

    with contextlib.ExitStack() as patches:
        for patch in *STACKS[stack](), mock.patch.dict(kernels.FAULTS, faults):
            patches.enter_context(patch)
        model = model.to(getattr(torch, dtype)).to(device).train()
        optimizer = make_optimizer(model.parameters())
        batches = [{key: moved(x) for key, x in batch.items()} for batch in batches[:steps]]
        with trainprobe.record(model, folder, **options):
            for batch in batches:
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return folder
