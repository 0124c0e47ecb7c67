"""Stock convolutional networks in 16 bits, where ReLU and BatchNorm make every gradient rough."""

from dataclasses import replace

import pytest

import trainprobe
from support.toy import assert_healthy

pytest.importorskip("transformers", reason="needs transformers")
from mutations.configuration import Configuration
from mutations.training import record


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "seed", "precision", "implementation"),
    [("regnet", 9169, "autocast-fp16", "fused"), ("resnet", 9316, "autocast-bf16", "")],
)
def test_a_gradient_of_a_few_elements_may_be_far_off(
    architecture, seed, precision, implementation, tmp_path
):
    reference = Configuration(architecture, seed, "adamw", dropout=0.1, clip=True, steps=2)
    healthy = replace(reference, precision=precision, implementation=implementation)
    record(reference, tmp_path / "a")
    record(healthy, tmp_path / "b")
    assert_healthy(trainprobe.compare(tmp_path / "a", tmp_path / "b"))
