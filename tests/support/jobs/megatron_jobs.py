"""Trains megatron-core's GPT under each layout of `cases.json`, with and without faults."""

import gc
import json
import re
import sys
import zlib
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributed, nn

import trainprobe
from support.jobs import megatron_on_cpu  # noqa: F401

# isort: split
from megatron.core import parallel_state as state
from megatron.core import tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as copy_to
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as reduce_from
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import get_batch_on_this_cp_rank

from support.jobs.megatron_faults import FAULTS

LENGTH, WORDS, WIDTH, BATCH = 16, 64, 32, 8
DEFAULTS = {
    **dict.fromkeys(("tp", "pp", "cp", "ep"), 1),
    **dict.fromkeys(("sp", "zero", "overlap", "recompute", "moe", "llama", "gathering"), False),
    **{"dtype": "float32", "scale": 2.0**10, "fault": "", "steps": 2, "rows": 2, "layers": 2},
    **{"watch": "record", "options": {}, "given": "wrapper", "virtual": None, "clip": 1.0},
}


class GatheringAttention(nn.Module):
    """Only Transformer Engine's attention knows context parallelism."""

    def __init__(self, config, **ignored):
        super().__init__()
        self.group = state.get_context_parallel_group()

    def forward(self, query, key, value, mask, **ignored):
        everywhere = torch.arange(LENGTH)
        places = own_part(everywhere[None])[0]
        key, value = (self.gather(each, places) for each in (key, value))
        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * query.shape[-1] ** -0.5
        weights = scores.masked_fill(everywhere > places[:, None], -torch.inf).softmax(-1)
        return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2)

    def gather(self, own, places):
        whole = own.new_zeros(LENGTH, *own.shape[1:]).index_copy(0, places, own)
        return copy_to(reduce_from(whole.flatten(), self.group), self.group).view_as(whole)


def own_part(rows):
    return get_batch_on_this_cp_rank({"rows": rows.contiguous()})["rows"]


def configuration(case):
    dtype = getattr(torch, case.dtype)
    given = {"params_dtype": dtype, "pipeline_dtype": dtype, "use_cpu_initialization": True}
    given |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    given |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "sequence_parallel": case.sp}
    given |= {"tensor_model_parallel_size": case.tp, "pipeline_model_parallel_size": case.pp}
    given |= {"context_parallel_size": case.cp, "deallocate_pipeline_outputs": True}
    given |= {"virtual_pipeline_model_parallel_size": case.virtual}
    if case.virtual:
        given |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
        given |= {"deallocate_pipeline_outputs": False}  # gloo would still be sending them
    if case.recompute:
        given |= {"recompute_granularity": "full", "recompute_method": "uniform"}
        given |= {"recompute_num_layers": 1}
    if case.llama:
        given |= {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
        given |= {"activation_func": nn.functional.silu, "num_query_groups": 2}
        given |= {"qk_layernorm": True}
    if case.moe:
        given |= {"num_moe_experts": 4, "expert_model_parallel_size": case.ep}
        given |= {"add_bias_linear": False, "moe_token_dispatcher_type": "alltoall"}
        given |= {"expert_tensor_parallel_size": state.get_expert_tensor_parallel_world_size()}
    return TransformerConfig(
        num_layers=case.layers, hidden_size=WIDTH, num_attention_heads=4, **given
    )


def stage(case, config, number):
    spec = get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=config.qk_layernorm)
    if case.gathering:
        spec.submodules.self_attention.submodules.core_attention = GatheringAttention
    ends = state.is_pipeline_first_stage, state.is_pipeline_last_stage
    first, last = (is_end(ignore_virtual=number is None, vp_stage=number) for is_end in ends)
    model = GPTModel(
        *(config, spec, WORDS, LENGTH, first, last),
        share_embeddings_and_output_weights=case.llama,
        position_embedding_type="rope" if case.llama else "learned_absolute",
        vp_stage=number,
    )
    for name, weight in model.named_parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)
        if weight.dim() > 1:
            weight.data.copy_(first_values(name_in_job(case, model, name), weight))
    return model


def name_in_job(case, model, name):
    first_expert = state.get_expert_model_parallel_rank() * 4 // case.ep
    layers = model.decoder.layers
    name = re.sub(r"(?<=layers\.)\d+", lambda n: str(layers[int(n[0])].layer_number), name)
    name = re.sub(r"(?<=experts\.)\d+", lambda n: str(int(n[0]) + first_expert), name)
    return name.replace("output_layer", "embedding.word_embeddings") if case.llama else name


def first_values(name, weight):
    """The same under every layout."""
    group = state.get_tensor_model_parallel_group()
    group = state.get_expert_tensor_parallel_group() if "experts" in name else group
    shape, dim, ranks = list(weight.shape), weight.partition_dim, group.size()
    shape[dim] *= ranks if weight.tensor_model_parallel else 1
    whole = 0.1 * torch.randn(shape, generator=torch.manual_seed(zlib.crc32(name.encode())))
    if not weight.tensor_model_parallel:
        return whole
    parts = whole.chunk(ranks * weight.partition_stride, dim)
    return torch.cat(parts[group.rank() :: ranks], dim)


def forward(batches, model):
    tokens = next(batches)
    places = torch.arange(LENGTH).expand(len(tokens), LENGTH)
    ids, places, labels = map(own_part, (tokens[:, :-1], places, tokens[:, 1:]))
    losses = model(ids, places, torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool(), labels=labels)
    count = torch.tensor(losses.numel(), dtype=torch.int)
    return losses, lambda losses: (losses.float().sum(), count, {})


def build(case):
    config = configuration(case)
    numbers = range(case.virtual) if case.virtual else [None]
    stages = [stage(case, config, number) for number in numbers]
    sharding = {"use_distributed_optimizer": case.zero, "overlap_param_gather": case.overlap}
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=case.overlap,
        bucket_size=4000 if case.overlap else None,
        **sharding,
    )
    halves = [
        Float16Module(config, each) if config.bf16 or config.fp16 else each for each in stages
    ]
    models = [DistributedDataParallel(config, reduction, each) for each in halves]
    precision = {name: getattr(config, name) for name in ("bf16", "fp16", "params_dtype")}
    scaling = {"initial_loss_scale": case.scale, "hysteresis": 1, "clip_grad": case.clip}
    settings = OptimizerConfig(lr=1e-3, **scaling, **precision, **sharding)
    optimizer = get_megatron_optimizer(settings, models)
    config.finalize_model_grads_func = finalize_model_grads
    config.grad_scale_func = optimizer.scale_loss
    config.no_sync_func = [each.no_sync for each in models] if case.virtual else models[0].no_sync
    return SimpleNamespace(config=config, stages=stages, models=models, optimizer=optimizer)


def train(case, job):
    size, rank = state.get_data_parallel_world_size(), state.get_data_parallel_rank()
    for job.step in range(case.steps):
        tokens = torch.randint(WORDS, (BATCH, LENGTH + 1), generator=torch.manual_seed(job.step))
        batches = tokens.split(case.rows)[rank::size]
        for model in job.models:
            model.zero_grad_buffer()
        job.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in job.models],
            model=job.models,
            num_microbatches=len(batches),
            seq_length=LENGTH,
            micro_batch_size=case.rows,
            forward_only=False,
        )
        job.updates += job.optimizer.step()[0]
    weights = (weight for model in job.models for weight in model.parameters())
    return zlib.crc32(b"".join(each.detach().float().numpy().tobytes() for each in weights))


def sizes(given):
    return [(DEFAULTS | given)[name] or 0 for name in ("tp", "pp", "virtual", "cp", "ep")]


def run(folder, given):
    case = SimpleNamespace(**DEFAULTS | given)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    job = build(case)
    job.step, job.updates, job.faulty_step = 0, 0, case.steps - 1
    model = {"wrapper": job.models, "inner": job.stages, "none": None}[case.given]
    digest = None
    with ExitStack() as undo:
        if case.fault:
            FAULTS[case.fault](job, undo)
        if case.watch == "record":
            undo.enter_context(trainprobe.record(model, folder, **case.options))
        elif case.watch == "monitor":
            optimizer = model and job.optimizer
            undo.enter_context(trainprobe.monitor(model, optimizer, folder, **case.options))
        digest = train(case, job)
    result = folder.with_name(f"{folder.name}.{distributed.get_rank()}.json")
    result.write_text(json.dumps({"weights": digest, "updates": job.updates}))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    cases = json.loads((root / sys.argv[2]).read_text())
    for layout, names in groupby(
        sorted(cases, key=lambda n: sizes(cases[n])), lambda n: sizes(cases[n])
    ):
        tp, pp, virtual, cp, ep = layout
        others = {"context_parallel_size": cp, "expert_model_parallel_size": ep}
        others["expert_tensor_parallel_size"] = 1 if ep > 1 else tp  # gloo gathers no uneven parts
        state.initialize_model_parallel(tp, pp, virtual or None, **others)
        for name in names:
            run(root / name, cases[name])
        distributed.barrier()
        state.destroy_model_parallel()
        # Each of its thirty groups has threads that poll.
        for group in list(distributed.distributed_c10d._world.pg_map)[1:]:
            distributed.destroy_process_group(group)
        gc.collect()
    distributed.destroy_process_group()
