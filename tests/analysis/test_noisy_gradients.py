"""Stock convolutional networks in 16 bits, where ReLU and BatchNorm make every gradient rough."""

import pytest

import trainprobe
from support.toy import assert_healthy

pytest.importorskip("transformers", reason="needs transformers")
from mutations.__main__ import draw
from mutations.training import record


@pytest.mark.heavy
@pytest.mark.parametrize(("architecture", "seed"), [("regnet", 9169), ("resnet", 9316)])
def test_a_gradient_of_a_few_elements_may_be_far_off(architecture, seed, tmp_path):
    reference, healthy, _ = draw(seed, [architecture], 2)
    record(reference, tmp_path / "a")
    record(healthy, tmp_path / "b")
    assert_healthy(trainprobe.compare(tmp_path / "a", tmp_path / "b"))
