"""What is peculiar to CUDA and its libraries, imitated on the CPU."""

import pytest
import torch
from torch import nn

import trainprobe
from support.processes import python, warm
from support.runs import steps_of
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.capture.torch.settings import reduced_precision
from trainprobe.operators.precision import is_reduced

pytestmark = warm

# As aten/src/ATen/native/transformers/cuda/attention_backward.cu decides.
DETERMINISM = """
import sys, torch, trainprobe

def backward(gradient, *rest, **options):
    is_on = torch.are_deterministic_algorithms_enabled()
    print(is_on and not torch.is_deterministic_algorithms_warn_only_enabled())
    return gradient, gradient, gradient

name, library = "_scaled_dot_product_flash_attention", torch.library.Library("aten", "IMPL")
library.impl(name, lambda q, *_: (q + 1, q + 2, None, None, 8, 8, q + 3, q + 4, q + 5), "CPU")
library.impl(f"{name}_backward", backward, "CPU")
torch.backends.cuda.is_built = lambda: True
for deterministic in False, True:
    trainprobe.seed_everything(0, deterministic=deterministic)
    q = torch.randn(1, 2, 8, 8, requires_grad=True)
    with trainprobe.record(None, f"{sys.argv[1]}/{deterministic}"):
        getattr(torch, name)(q, q, q)[0].sum().backward()
print(torch.is_deterministic_algorithms_warn_only_enabled())
print(torch.backends.cuda.cudnn_sdp_enabled())
"""


@pytest.mark.heavy
def test_a_seed_makes_attention_repeat_and_other_kernels_only_warn(tmp_path):
    assert python("-c", DETERMINISM, tmp_path).stdout.split() == ["False", "True", "True", "False"]


def test_cudnns_recurrent_layers_default_to_tf32():
    assert is_reduced("_cudnn_rnn_backward", "cuda", reduced_precision())
    assert not is_reduced("mm", "cuda", reduced_precision())


@pytest.mark.parametrize(
    ("device", "layer", "is_tf32"),
    [
        ("cuda", nn.Conv1d(4, 4, 1), True),
        ("cuda", nn.Linear(4, 4), False),
        ("npu", nn.Conv1d(4, 4, 1), False),
    ],
)
def test_cudnns_switch_loosens_only_a_step_that_runs_cudnn(tmp_path, device, layer, is_tf32):
    with trainprobe.record(layer, tmp_path):
        layer(torch.ones(4, 4))
    graph = Graph(steps_of(tmp_path)[0], Catalogue())
    for element in graph.distinct_elements.values():
        element.device = device
    assert bool(graph.tf32_roundoff) == is_tf32


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(x, dropout_p):
        return x + dropout_p

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def test_a_functions_own_rate_is_restored_afterwards(tmp_path):
    with trainprobe.record(None, tmp_path, dropout=False):
        assert Noisy.apply(torch.ones(()), 0.5) == Noisy.apply(torch.ones(()), dropout_p=0.5) == 1
    assert Noisy.apply(torch.ones(()), 0.5) == 1.5
