"""Attributes come back as they were, in whatever order their patches are removed."""

import itertools
from types import SimpleNamespace

import pytest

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
