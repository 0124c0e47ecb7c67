"""Saved tensors, healthy runs and mapping files."""

import shlex
import shutil

import pytest
import torch
from torch import Tensor, nn

import trainprobe
from support.toy import Toy, assert_blames, assert_healthy, compare, train

KERNEL = {"change": lambda x: x}


@torch.library.custom_op("evidence::kernel", mutates_args=())
def kernel(x: Tensor) -> Tensor:
    return KERNEL["change"](x.clone())


kernel.register_autograd(lambda _, gradient: gradient)


def with_kernel(change):
    def install(model):
        KERNEL["change"] = change
        model.blocks[1].up.register_forward_hook(lambda m, i, out: kernel(out))

    return install


def one_wrong_element(x):
    x[3, 7] += 0.3
    return x


def test_one_wrong_element_needs_saved_tensors(tmp_path):
    suspect = {"change": with_kernel(one_wrong_element), "precision": "bf16"}
    reference = {"change": with_kernel(lambda x: x)}
    assert_healthy(compare(tmp_path / "sketches", suspect, reference, steps=1))
    verdict = compare(tmp_path / "tensors", suspect, reference, steps=1, tensors=True)
    assert_blames(verdict, "blocks.1.up", "forward", "operator")
    assert "one bad element, at [3, 7]" in str(verdict)


@pytest.mark.heavy(but={"precision": ["bf16"]})
@pytest.mark.parametrize("precision", ["bf16", "amp-bf16", "fp64"])
def test_saved_tensors_raise_no_alarm(tmp_path, precision):
    assert_healthy(compare(tmp_path, {"precision": precision}, tensors=True, steps=3))


def test_printed_options_save_the_culprits_tensors(tmp_path):
    suspect = {"change": lambda model: setattr(model.blocks[1].norm, "eps", 0.1)}
    first = compare(tmp_path / "first", suspect)
    words = shlex.split(first.culprit.save_with)
    assert first.culprit.save_with in str(first) and words[::2] == [
        "--steps",
        "--ranks",
        "--tensors",
    ]
    second = compare(
        tmp_path / "second", suspect, steps_recorded=words[1], ranks=words[3], tensors=words[5]
    )
    assert "cosine 0.99" in str(second)
    assert second.culprit.save_with == ""


def test_missing_tensor_files_never_pass(tmp_path):
    runs = [train(tmp_path / name, tensors="head") for name in "ab"]
    shutil.rmtree(runs[1] / "rank0.tensors")
    verdict = trainprobe.compare(*runs)
    assert verdict.status == "inconclusive" and "rank0.tensors" in str(verdict)


def jitter(size, seed):
    generator = torch.Generator().manual_seed(seed)
    return with_kernel(lambda x: x + (size * torch.randn(x.shape, generator=generator)).to(x.dtype))


def test_noise_widens_the_bound_of_a_noisy_kernel(tmp_path):
    reference, healthy, suspect = (train(tmp_path / str(i), jitter(1e-3, i)) for i in range(3))
    assert trainprobe.compare(reference, suspect).status == "diverged"
    assert_healthy(trainprobe.compare(reference, suspect, noise=healthy))
    worse = train(tmp_path / "worse", jitter(2e-2, 3))
    assert_blames(trainprobe.compare(reference, worse, noise=[healthy]), "blocks.1.up", "forward")


def test_noise_tightens_a_generous_bound(tmp_path):
    reference = train(tmp_path / "reference", jitter(0, 0))
    healthy = train(tmp_path / "healthy", jitter(0, 0), precision="bf16")
    suspect = train(tmp_path / "suspect", jitter(0.017, 0), precision="bf16")
    assert_healthy(trainprobe.compare(reference, suspect))
    assert_blames(trainprobe.compare(reference, suspect, noise=healthy), "blocks.1.up", "forward")


class Twins(nn.Module):
    """Two branches that start equal, so that weights cannot tell them apart."""

    def __init__(self, names, eps=1e-5):
        super().__init__()
        self.toy, self.names = Toy(), names
        for name in sorted(names):
            self.add_module(name, nn.LayerNorm(8, eps=eps if name == names[1] else 1e-5))

    def forward(self, x):
        first, second = (getattr(self, name) for name in self.names)
        return self.toy(first(x) + 2 * second(x * x))


def test_mapping_pairs_what_nothing_else_can(tmp_path):
    reference = train(tmp_path / "reference", build=lambda: Twins(["a", "b"]))
    renamed = train(tmp_path / "renamed", build=lambda: Twins(["z", "y"]))
    (tmp_path / "map.yaml").write_text("z: a\ny: b\ntoy.blocks.*: toy.blocks.*\n")
    assert (
        trainprobe.compare(reference, renamed, mapping=tmp_path / "map.yaml").status == "identical"
    )
    faulty = train(tmp_path / "faulty", build=lambda: Twins(["z", "y"], eps=0.1))
    assert_blames(
        trainprobe.compare(reference, faulty, mapping={"z": "a", "y": "b"}), "y", "forward"
    )
    with pytest.raises(trainprobe.TrainprobeError, match="the suspect has no module 'a'"):
        trainprobe.compare(reference, renamed, mapping={"a": "z"})
