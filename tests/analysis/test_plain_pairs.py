"""The short way must reach the verdict of the long one."""

import pytest

import trainprobe
from support.toy import train
from trainprobe.analysis.compare.plain_pairs import PlainPairs


def wrong_eps(model):
    model.blocks[1].norm.eps = 1e-2


@pytest.mark.parametrize("change", [None, wrong_eps])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_verdict_is_the_same_without_it(tmp_path, monkeypatch, precision, change):
    runs = train(tmp_path / "a"), train(tmp_path / "b", change, precision=precision)
    short = str(trainprobe.compare(*runs))
    monkeypatch.setattr(PlainPairs, "agrees", lambda *_: False)
    assert str(trainprobe.compare(*runs)) == short
