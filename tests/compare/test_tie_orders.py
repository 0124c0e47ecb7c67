"""Sorts whose ties fall in another order, as they do between a CPU and a GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import trainprobe
from support.toy import assert_blames, assert_healthy

aten = torch.ops.aten
TOKENS, WIDTH, EXPERTS = 48, 16, 4


@contextmanager
def kernels(**replacements):
    """Below the recorder, which sees the same calls as on any device."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in replacements.items():
            library.impl(name.replace("__", "."), kernel, "CPU")
        yield


def sort_with(change):
    def sort(keys, *, stable=False, dim=-1, descending=False):
        order = torch.tensor(sorted(range(len(keys)), key=lambda i: (int(keys[i]), -i)))
        return keys[order], change(order)

    return sort


other_ties = sort_with(lambda order: order)


def unsorted_topk(scores, k, dim=-1, largest=True, sorted=True):
    order = scores.argsort(-1, descending=True)[:, :k].flip(-1)
    return scores.gather(-1, order), order


class Experts(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4)

    def forward(self, x, experts):
        experts, order = torch.sort(experts)
        rows = torch.bmm(x[order].unsqueeze(1), self.weight[experts]).squeeze(1)
        if self.fault == "scaled gradient":
            rows.register_hook(lambda gradient: gradient * 1.2)
        rows = nn.functional.leaky_relu(rows, 0.1001 if self.fault == "slope" else 0.1).tanh()
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order))
        return rows[order if self.fault == "wrong inverse" else inverse]


class Model(nn.Module):
    def __init__(self, fault, unsorted):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.experts, self.unsorted = Experts(fault), unsorted

    def forward(self, x, experts):
        x = self.first(x)
        if self.unsorted:
            return x.topk(3, sorted=False).values.sum(-1)
        return self.last(x + 0.1 * self.experts(x, experts))


def record(folder, dtype=torch.float32, fault="", unsorted=False, **replacements):
    torch.manual_seed(0)
    model = Model(fault, unsorted).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = [(torch.randn(TOKENS, WIDTH), torch.randint(EXPERTS, (TOKENS,))) for _ in range(2)]
    with kernels(**replacements), trainprobe.record(model, folder):
        for x, experts in batches:
            model(x.to(dtype), experts).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return folder


pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return record(tmp_path_factory.mktemp("reference"))


def compare(reference, folder, sort=other_ties, **options):
    return trainprobe.compare(reference, record(folder, sort__stable=sort, **options))


@dtypes
def test_an_order_that_is_undone_is_no_fault(reference, tmp_path, dtype):
    assert_healthy(compare(reference, tmp_path, dtype=dtype))


@dtypes
@pytest.mark.parametrize("fault", ["wrong inverse", "scaled gradient"])
def test_a_fault_among_the_reordered_values_is_found(reference, tmp_path, dtype, fault):
    verdict = compare(reference, tmp_path, dtype=dtype, fault=fault)
    assert verdict.status == "diverged" and verdict.culprit.module == "experts", str(verdict)


def test_another_argument_among_them_is_named(reference, tmp_path):
    assert_blames(compare(reference, tmp_path, fault="slope"), "experts", "forward", "setting")


def test_a_wrong_kernel_among_them_is_named(reference, tmp_path):
    def tanh_backward(gradient, output):
        return 1.01 * gradient * (1 - output * output)

    verdict = compare(reference, tmp_path, tanh_backward=tanh_backward)
    assert_blames(verdict, "experts", "forward", "layout")
    assert "the first norm to differ, by 9.9e-03, is that of aten.tanh_backward" in str(verdict)


@dtypes
@pytest.mark.parametrize("change", [lambda x: x.roll(1), lambda x: x.flip(0)], ids=["roll", "flip"])
def test_a_wrong_sort_is_found(reference, tmp_path, dtype, change):
    verdict = compare(reference, tmp_path, sort_with(change), dtype=dtype)
    assert_blames(verdict, "experts", "forward")
    assert "aten.sort" in str(verdict)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_unsorted_topk_may_have_any_order(tmp_path, dtype):
    reference = record(tmp_path / "reference", unsorted=True)
    suspect = record(tmp_path / "suspect", dtype, unsorted=True, topk=unsorted_topk)
    assert_healthy(trainprobe.compare(reference, suspect))
