"""Faults to plant in a Megatron job. The numbered ones re-enact reports to NVIDIA/Megatron-LM."""

from contextlib import suppress
from importlib import import_module
from unittest.mock import Mock, patch

import torch
from megatron.core import parallel_state as state

FAULTS = {}
finalizing = import_module("megatron.core.distributed.finalize_model_grads")
optimizers = import_module("megatron.core.optimizer.optimizer")


def fault(plant):
    FAULTS[plant.__name__] = plant


def last_layer(job):
    return job.stages[-1].decoder.layers[-1] if state.is_pipeline_last_stage() else None


@fault
def doubled_gradient(job, undo):
    if layer := last_layer(job):
        layer.mlp.linear_fc1.weight.register_hook(lambda gradient: gradient * 2)


@fault
def nan_gradient(job, undo):
    def spoil(gradient):
        return gradient * float("nan") if job.step == job.faulty_step else gradient

    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        last_layer(job).mlp.linear_fc1.weight.register_hook(spoil)


@fault
def other_activation(job, undo):
    if layer := last_layer(job):
        layer.mlp.activation_func = torch.nn.functional.silu


@fault
def other_weight(job, undo):
    if layer := last_layer(job):
        layer.mlp.linear_fc2.weight.data *= 1.2
    job.optimizer.reload_model_params()


@fault
def swapped_experts(job, undo):
    if state.get_expert_model_parallel_rank():
        first, second = last_layer(job).mlp.experts.local_experts
        first.forward, second.forward = second.forward, first.forward


@fault
def scaled_expert(job, undo):
    if state.get_expert_model_parallel_rank():
        last = last_layer(job).mlp.experts.local_experts[-1].linear_fc2
        last.register_forward_hook(lambda module, given, result: (result[0] * 1.2, result[1]))


@fault
def stale_weights(job, undo):
    """The master weights are updated, and never copied back."""
    for optimizer in job.optimizer.chained_optimizers:
        optimizer._copy_main_params_to_model_params = lambda: None


@fault
def crash(job, undo):
    undo.enter_context(suppress(MemoryError))
    job.optimizer.step = Mock(side_effect=MemoryError)


@fault
def router_599(job, undo):
    """Under sequence parallelism, the router's gradient is not summed over the tensor ranks."""
    for layer in job.stages[0].decoder.layers:
        layer.mlp.router.weight.sequence_parallel = False


@fault
def final_norm_1446(job, undo):
    """The same, for the last norm."""
    for weight in job.stages[-1].decoder.final_layernorm.parameters():
        weight.sequence_parallel = False


@fault
def untied_656(job, undo):
    """The first and the last stage do not add up the gradients of their shared embedding."""
    undo.enter_context(patch.object(finalizing, "_allreduce_word_embedding_grads"))


@fault
def context_scale_906(job, undo):
    """Gradients are averaged over the data ranks, and summed over the context ranks."""
    for buffer in job.models[0].buffers:
        for bucket in buffer.buckets:
            bucket.gradient_scaling_factor = 1 / state.get_data_parallel_world_size()


@fault
def expert_scale_7165(job, undo):
    """The experts' gradients are scaled for the wrong group."""
    for buffer in job.models[0].expert_parallel_buffers:
        for bucket in buffer.buckets:
            bucket.gradient_scaling_factor = 1 / state.get_expert_data_parallel_world_size()


@fault
def short_norm_5916(job, undo):
    """The norm for clipping leaves out shards that it takes for another rank's duplicates."""
    is_first = state.get_tensor_model_parallel_rank() == 0
    name = "param_is_not_tensor_parallel_duplicate"
    undo.enter_context(patch.object(optimizers.tensor_parallel, name, lambda *a, **k: is_first))
