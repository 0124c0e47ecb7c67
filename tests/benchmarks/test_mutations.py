"""The mutation benchmark's own claims: rewrites change nothing, and faults wait for their step."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("transformers", reason="needs transformers")
from mutations import architectures, results
from mutations.configuration import Configuration
from mutations.faults import FAULTS
from mutations.job import NoPlace
from mutations.rewrites import REWRITES, fusing
from mutations.scoring import is_placed
from mutations.seeds import draw
from mutations.training import record

ARCHITECTURES = ["llama", "bert", "gpt2", "resnet"]


@pytest.fixture
def twin_rank(monkeypatch):
    """Stands for a second rank with the same gradients."""
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: tensor.mul_(2))


@lru_cache(4)
def original(config):
    return record(config, None)[0]


@pytest.fixture
def only_fp64(twin_rank, monkeypatch):
    """Models and rewrites cast to narrower types on purpose."""
    monkeypatch.setattr(torch, "float32", torch.float64)
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    # Grouped products have no fp64 kernel.
    monkeypatch.setitem(architectures.STOCK["mixtral"][2], "experts_implementation", "eager")
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(usual)


def has_place_and_is_equal(name, architecture, dropout=0.1):
    optimizer = "adamw" if name.startswith("adamw") else "sgd"
    attention = "eager" if name.startswith("softmax") else "sdpa"
    settings = {"average": True, "schedule": True, "ranks": 2, "attention": attention}
    config = Configuration(
        architecture, 1, optimizer, dropout, True, 3, precision="fp64", **settings
    )
    try:
        rewritten, _ = record(replace(config, rewrites=(name,)), None)
    except NoPlace:
        return False
    assert rewritten.keys() == original(config).keys()
    for key, value in original(config).items():
        assert np.abs(rewritten[key] - value).max() <= 1e-10, (name, architecture, key)
    return True


@pytest.mark.heavy
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_equals_the_original_in_fp64(name, only_fp64):
    assert any(has_place_and_is_equal(name, architecture) for architecture in ARCHITECTURES)


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", architectures.ARCHITECTURES)
def test_rewrites_that_go_by_layer_names_suit_each_architecture(architecture, only_fp64):
    for name in fusing.REWRITES:
        has_place_and_is_equal(name, architecture, dropout=0.0)


@pytest.mark.heavy
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_changes_nothing_before_its_first_step(name, twin_rank):
    for architecture in ARCHITECTURES:
        with suppress(NoPlace):
            _, healthy, faulty = draw(1, architecture, 3, "cpu", FAULTS[name])
            wrong, blame = record(replace(faulty, first_step=1), None)
            break
    right, _ = record(healthy, None)
    assert blame.modules and blame.kinds
    assert all(np.array_equal(right[key], wrong[key]) for key in right if key[1] < 1)


@pytest.mark.heavy
@pytest.mark.parametrize("kernel", ["copy", "linear", "norm"])
def test_a_healthy_kernel_computes_what_its_module_did(kernel):
    config = Configuration("bert", 1, "sgd", 0.0, False, 2)
    assert not results.differ(original(config), original(replace(config, kernel=kernel)))


def test_size_is_the_ratio_of_the_errors():
    reference, healthy, faulty = (
        {(0, 0, "gradient", "w"): np.full(4, value)} for value in (1.0, 1.01, 1.2)
    )
    assert results.size(reference, healthy, faulty, "bf16")[0] == pytest.approx(20)
    assert results.size(reference, reference, faulty, "bf16")[0] == pytest.approx(0.2 * 512)


@pytest.mark.parametrize(
    ("step", "module", "phase", "placed"),
    [
        (1, "", "backward", True),
        (2, "head", "optimizer", True),
        (0, "", "optimizer", False),
        (1, "head", "forward", False),
    ],
)
def test_a_fault_in_all_weights_is_placed_by_step_and_phase(step, module, phase, placed):
    label = {"first_step": 1, "modules": [""], "all_weights": True}
    assert is_placed(label, SimpleNamespace(step=step, module=module, phase=phase)) == placed
