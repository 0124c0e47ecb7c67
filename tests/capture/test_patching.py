"""Attributes come back as they were, in whatever order their patches are removed."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import trainprobe
from trainprobe.capture.patching import Patch, Patches, wrap


def plus(amount):
    return lambda original, args, kwargs: original(*args, **kwargs) + amount


@pytest.mark.parametrize("order", list(itertools.permutations([1, 10, 100])))
def test_each_wrapper_acts_until_it_is_removed(order):
    home = SimpleNamespace(function=abs)
    patches = {amount: wrap(home, "function", plus(amount)) for amount in (1, 10, 100)}
    kept = home.function
    for amount in order:
        patches.pop(amount).remove()
        assert home.function(0) == kept(0) == sum(patches)
    assert home.function is abs


def test_an_inherited_method_is_inherited_again():
    class Text(str):
        pass

    with Patch(Text, "upper", str.lower):
        assert Text("aB").upper() == "ab"
    assert "upper" not in vars(Text)


def test_what_the_script_sets_meanwhile_stays():
    home = SimpleNamespace(function=abs)
    with wrap(home, "function", plus(1)):
        home.function = len
    assert home.function is len


def test_lifted_patches_come_back_unless_they_were_removed():
    home, patches = SimpleNamespace(function=abs), Patches()
    for amount in 1, 10:
        patches.add(wrap(home, "function", plus(amount)))
    with patches.lifted():
        assert home.function is abs
    assert home.function(0) == 11
    with patches.lifted():
        patches.remove()
    assert home.function is abs


def test_dropout_stays_off_while_a_monitor_of_attention_ends_its_steps(tmp_path):
    original, x = functional.scaled_dot_product_attention, torch.randn(1, 8, 4)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
    with (
        trainprobe.monitor(model, optimizer, tmp_path / "a", measures=["default", "attention"]),
        trainprobe.record(model, tmp_path / "b", dropout=False),
    ):
        for _ in range(3):
            y = model(x)
            out = functional.scaled_dot_product_attention(y, y, y, dropout_p=0.5)
            assert torch.equal(out, original(y, y, y))
            out.sum().backward()
            optimizer.step()
    assert functional.scaled_dot_product_attention is original
