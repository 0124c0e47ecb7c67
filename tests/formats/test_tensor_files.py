import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch

import trainprobe
from support.checks import command
from trainprobe.formats.tensor_files import read_tensor

TYPES = "float64 float32 float16 bfloat16 float8_e4m3fn int64 int8 uint8 uint16 bool complex64"
FORMS = {
    "plain": lambda x: x,
    "transposed slice": lambda x: x[1:, ::2].T,
    "expanded": lambda x: x[0].expand(3, -1),
    "0-d": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
    "conjugate": lambda x: x.conj(),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", TYPES.split())
def test_what_torch_saves(tmp_path, dtype, form):
    values = torch.arange(24.0).view(4, 6)
    tensor = FORMS[form]((values * 1j if "complex" in dtype else values).to(getattr(torch, dtype)))
    torch.save(tensor, tmp_path / "x.pt")
    array = read_tensor(tmp_path / "x.pt")
    assert array.dtype.name == dtype
    assert array.astype(complex).tolist() == tensor.to(torch.complex128).tolist()


def test_no_code_is_run(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Opens(), tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([Opens()]))
    (tmp_path / "old.pt").write_bytes(pickle.dumps(Opens()))
    for name in "x.pt", "x.npy", "old.pt":
        with pytest.raises(trainprobe.TrainprobeError, match=name):
            read_tensor(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_damage_gives_a_tensor_or_our_error(tmp_path):
    torch.save(torch.arange(24.0).view(4, 6).T, tmp_path / "x.pt")
    with zipfile.ZipFile(tmp_path / "x.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    chance, refused = random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(members["x/data.pkl"])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        with zipfile.ZipFile(tmp_path / "y.pt", "w") as archive:
            for name, content in {**members, "x/data.pkl": bytes(damaged)}.items():
                archive.writestr(name, content)
        try:
            assert read_tensor(tmp_path / "y.pt").max(initial=0) <= 23
        except trainprobe.TrainprobeError:
            refused += 1
    assert refused > 200


def test_files_and_folders_are_runs(tmp_path, capsys):
    torch.manual_seed(0)
    values = torch.randn(12, 16, 16)
    for side in "abc":
        (tmp_path / side).mkdir()
    for number, value in enumerate(values):
        np.save(tmp_path / "a" / f"layer{number}.npy", value.numpy())
        torch.save(value.bfloat16(), tmp_path / "b" / f"layer{number}.pt")
        torch.save(value * (1.01 if number in (9, 10) else 1), tmp_path / "c" / f"layer{number}.pt")
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "rounding"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "c").culprit.op == "layer9"
    assert (
        trainprobe.compare(tmp_path / "a/layer1.npy", tmp_path / "c/layer1.pt").status
        == "identical"
    )
    verdict = trainprobe.compare(tmp_path / "a/layer1.npy", tmp_path / "b/layer2.pt")
    assert verdict.status == "diverged" and "cosine" in str(verdict)
    shown = command(capsys, "show", tmp_path / "c/layer0.pt")[1]
    assert shown["first_elements"][:2] == values[0, 0, :2].tolist()
    (tmp_path / "b/layer3.pt").unlink()
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "inconclusive"


def test_files_that_differ_only_in_their_ending_are_all_compared(tmp_path):
    values = torch.arange(100.0)
    for side, factors in {"a": (1, 1), "b": (2, 1), "c": (1, 2)}.items():
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "x.npy", factors[0] * values.numpy())
        torch.save(factors[1] * values, tmp_path / side / "x.pt")
    found = [trainprobe.compare(tmp_path / "a", tmp_path / side).culprit for side in "bc"]
    assert [culprit and culprit.op for culprit in found] == ["x.npy", "x.pt"]


def test_a_folder_that_cannot_be_listed_never_passes(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    for name in "x.npy", "locked/y.npy":
        np.save(tmp_path / name, np.arange(4.0))
    scandir = os.scandir

    def refusing(path):  # permissions do not stop root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    verdict = trainprobe.compare(tmp_path, tmp_path)
    assert verdict.status == "inconclusive" and "locked: Permission denied" in str(verdict)


def test_linked_folders_are_read_once_and_deep_ones_never_pass(tmp_path):
    for side, factor in ("a", 1), ("b", 2):
        for name in side, f"{side}-elsewhere":
            (tmp_path / name).mkdir()
        np.save(tmp_path / side / "x.npy", np.arange(4.0))
        np.save(tmp_path / f"{side}-elsewhere" / "y.npy", factor * np.arange(4.0))
        (tmp_path / side / "linked").symlink_to(tmp_path / f"{side}-elsewhere")
        (tmp_path / side / "circle").symlink_to(tmp_path / side)
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").culprit.op == "linked/y"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "a").status == "identical"
    tmp_path.joinpath("a", *"1234567").mkdir(parents=True)
    assert trainprobe.compare(tmp_path / "a", tmp_path / "a").status == "inconclusive"
