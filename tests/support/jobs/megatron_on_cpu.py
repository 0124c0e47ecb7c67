"""Lets megatron-core train on CPUs with gloo. Import it first.

It replaces only what needs CUDA, Apex or Transformer Engine.
"""

import functools
import os
import warnings
from importlib import import_module

import torch
from torch import nn

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # it compiles its small functions
warnings.filterwarnings("ignore", module="megatron.*")
warnings.filterwarnings("ignore", message=".*(Apex|Transformer Engine|deprecated).*")


def on_cpu(make):
    @functools.wraps(make)
    def made(*args, **kwargs):
        return make(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return made


def type_name(tensor, *args, plain=torch.Tensor.type, **kwargs):
    found = plain(tensor, *args, **kwargs)  # its optimizers ask for torch.cuda.FloatTensor
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def norm(kind, config, hidden_size, eps=1e-5, **ignored):
    """Its own fallback refuses sequence parallelism."""
    module = (nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm)(hidden_size, eps)
    for weight in module.parameters():
        weight.sequence_parallel = config.sequence_parallel
    return module


for name in "zeros", "ones", "empty", "tensor", "full", "arange":
    setattr(torch, name, on_cpu(getattr(torch, name)))
torch.Tensor.type = type_name
torch.Tensor.cuda = nn.Module.cuda = lambda self, *args, **kwargs: self
torch.cuda.current_device = lambda: torch.device("cpu")
torch.cuda.synchronize = lambda *args, **kwargs: None
torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *a, **k: torch.get_rng_state()
torch.cuda.manual_seed = torch.default_generator.manual_seed
random = import_module("megatron.core.tensor_parallel.random")
random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
import_module("megatron.core.transformer.torch_norm").WrappedTorchNorm.__new__ = norm
dispatchers = import_module("megatron.core.transformer.moe.token_dispatcher")
all_to_all = dispatchers.MoEAlltoAllTokenDispatcher
all_to_all.cuda_dtoh_stream = object()


def sizes_to_host(self, point, tokens_per_expert=None):
    for name in "input_splits", "output_splits":
        if isinstance(sizes := getattr(self, name, None), torch.Tensor):
            setattr(self, name, sizes.tolist())
    return tokens_per_expert


all_to_all._maybe_dtoh_and_synchronize = sizes_to_host
import_module("megatron.core.transformer.moe.moe_utils").te_general_gemm = None
