"""A port to MindSpore, against its original in PyTorch, with no mapping."""

import csv
import runpy

import pytest

import trainprobe
from support.mindspore_runs import twins
from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main

DUMPS = SHARED_SAMPLES / "mindspore" / "msprobe_dumps"


@pytest.mark.skipif(not DUMPS.is_dir(), reason="needs the samples in ../shared")
@pytest.mark.parametrize("kind", ["statistics_L0", "statistics_L1", "tensor_mix"])
def test_msprobes_dumps_of_twins_agree(kind):
    verdict = trainprobe.compare(DUMPS / f"pytorch_{kind}", DUMPS / f"mindspore_{kind}")
    assert verdict.status == "rounding", verdict


@pytest.mark.skipif(not DUMPS.is_dir(), reason="needs the samples in ../shared")
def test_a_nan_that_only_the_norm_shows_is_found():
    assert trainprobe.find_nonfinite(DUMPS / "mindspore_nan_statistics").status == "nonfinite"


@pytest.fixture(params=["operators", "modules"])
def depth(request):
    pytest.importorskip("mindspore", reason="needs MindSpore: install the mindspore extra")
    return request.param


def assert_paired_and_silent(original, port):
    """Every module output, weight and gradient of the port is compared with its counterpart."""
    assert trainprobe.compare(port, original).status in ("identical", "rounding")
    table = port.with_suffix(".csv")
    assert main(["compare", str(original), str(port), "--csv", str(table)]) == 0
    with table.open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if not row["op"].startswith("aten.")]
    rows = [row for row in rows if row["dtype"] and row["op"] != "gradient"]
    assert len(rows) > 20
    assert [row for row in rows if row["result"] not in ("identical", "rounding")] == []


@pytest.mark.heavy
def test_a_faithful_port_pairs_and_raises_no_alarm(depth, tmp_path):
    training = 2, "Adam" if depth == "operators" else "SGD"
    assert_paired_and_silent(
        twins.train_in_pytorch(twins.in_pytorch(), tmp_path / "a", *training, depth=depth),
        twins.train_in_mindspore(twins.in_mindspore(), tmp_path / "b", *training, depth=depth),
    )


@pytest.mark.heavy
@pytest.mark.skipif(not DUMPS.is_dir(), reason="needs the samples in ../shared")
def test_the_samples_twins_pair_and_raise_no_alarm(depth, tmp_path):
    import mindspore as ms
    import torch

    tiny = runpy.run_path(DUMPS.parent / "scripts" / "tiny.py")
    original, port, x, y = tiny["pt_net"](), tiny["ms_net"](), tiny["X"], tiny["Y"]
    with trainprobe.record(original, tmp_path / "a", depth=depth):
        (original(torch.tensor(x)) - torch.tensor(y)).square().mean().backward()
    with trainprobe.record(port, tmp_path / "b", depth=depth):
        loss = lambda x: (port(x) - ms.Tensor(y)).square().mean()  # noqa: E731
        ms.value_and_grad(loss, None, port.trainable_params())(ms.Tensor(x))
    assert_paired_and_silent(tmp_path / "a", tmp_path / "b")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "module"),
    [
        ("eps", "blocks.1.norm2"),
        ("gelu", "blocks.1.mlp.1"),
        ("transposed", "blocks.1.attention.out"),
        ("padding", "conv"),
        ("momentum", "batch_norm"),
        ("backward", "blocks.1.attention"),
        ("last backward", ""),
    ],
)
def test_porting_faults_are_placed(fault, module, depth, tmp_path):
    verdict = trainprobe.compare(
        twins.train_in_pytorch(twins.in_pytorch(), tmp_path / "a", depth=depth),
        twins.train_in_mindspore(twins.in_mindspore(fault), tmp_path / "b", depth=depth),
    )
    assert verdict.culprit and verdict.culprit.module == module and not verdict.further, verdict
    assert (verdict.culprit.kind == "setting") == (fault in ("eps", "gelu", "padding", "momentum"))
