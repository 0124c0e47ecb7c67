import pytest
import torch
from torch import nn

from support.mindspore_runs import twins
from trainprobe import TrainprobeError, copy_weights


def test_renamed_shifted_and_transposed_layers():
    from transformers.pytorch_utils import Conv1D

    source = nn.Sequential(Conv1D(4, 4), nn.Dropout(0), nn.Linear(4, 4), nn.Linear(4, 4))
    target = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    assert copy_weights(source, target)["2.bias"] == "3.bias"
    torch.testing.assert_close(source(x := torch.randn(2, 4)), target(x))


def test_a_mapping_overrides_the_order():
    source, target = (nn.ModuleDict({n: nn.Linear(2, 2) for n in names}) for names in ("ab", "xy"))
    copy_weights(source, target, {"x": "b"})
    assert torch.equal(target.x.weight, source.b.weight)
    assert torch.equal(target.y.weight, source.a.weight)
    with pytest.raises(TrainprobeError, match="'b' pairs no weights"):
        copy_weights(source, target, {"b": "x"})


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (nn.Linear(2, 3), r"1.weight has the shape \[3, 2\]"),
        (nn.Linear(2, 2, False), "source's 1.bias"),
    ],
)
def test_nothing_is_copied_unless_everything_is(last, words):
    target = nn.Sequential(nn.Linear(2, 2), last)
    before = target[0].weight.clone()
    with pytest.raises(TrainprobeError, match=words):
        copy_weights(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), target)
    assert torch.equal(target[0].weight, before)


@pytest.mark.heavy
def test_to_mindspore_and_back():
    ms = pytest.importorskip("mindspore", reason="needs MindSpore: install the mindspore extra")
    ported, original, tokens = twins.in_mindspore(), twins.in_pytorch(), twins.batch(0)[0]
    theirs = torch.tensor(ported(ms.Tensor(tokens)).asnumpy())
    torch.testing.assert_close(theirs, original(torch.tensor(tokens)))
    back = twins.in_pytorch().bfloat16()
    assert copy_weights(ported, back)["batch_norm.running_mean"] == "batch_norm.moving_mean"
    assert back.batch_norm.running_mean.item() == pytest.approx(
        original.batch_norm.running_mean.item(), rel=0.01
    )
    line, cell = nn.Conv1d(2, 3, 4, bias=False), ms.nn.Conv1d(2, 3, 4)
    copy_weights(line, cell)
    assert (cell.weight.asnumpy().ravel() == line.weight.detach().numpy().ravel()).all()
