import argparse
import json
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from readers.checkpoints import save_mindspore
from safetensors.torch import save_file

from support.paths import SHARED_SAMPLES
from support.processes import python, torchrun, warm
from trainprobe import TrainprobeError
from trainprobe.analysis.weights.comparison import compare_weights
from trainprobe.formats.checkpoints.opening import open_checkpoint
from trainprobe.report.weights import WeightsReport

MINDSPORE = SHARED_SAMPLES / "mindspore" / "checkpoints"
pytestmark = [warm, pytest.mark.filterwarnings("ignore:torch.distributed is")]


class Opens:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def save_deflated(weights, path):
    torch.save(weights, plain := path.with_name("plain"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


WRITERS = {
    "safetensors": save_file,
    "torch": torch.save,
    "old torch": lambda w, path: torch.save(w, path, _use_new_zipfile_serialization=False),
    "deflated": save_deflated,
    "distributed": lambda w, path: dcp.save(w, checkpoint_id=path),
    "mindspore": save_mindspore,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_whole_and_damaged(diff, tmp_path, kind):
    torch.manual_seed(0)
    weights = {"a.weight": torch.randn(4, 3), "a.bias": torch.randn(4), "s": torch.tensor(2.0)}
    WRITERS[kind](weights, path := tmp_path / "saved")
    assert diff(weights, path)[1]["status"] == "identical"
    chance, reference = random.Random(0), open_checkpoint(tmp_path / "side0.safetensors")
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        whole = file.read_bytes()
        for attempt in range(120):
            damaged, is_cut = bytearray(whole), attempt % 5 == 0
            damaged[chance.randrange(len(whole))] = chance.randrange(256)
            file.write_bytes(whole[: chance.randrange(len(whole))] if is_cut else damaged)
            try:
                report = WeightsReport(compare_weights(reference, open_checkpoint(path)))
                assert str(report) and json.dumps(report.to_dict(), allow_nan=False)
                assert report.exit_code or not is_cut
            except TrainprobeError as error:
                assert str(path) in str(error)
        file.write_bytes(whole)


def test_training_checkpoints_and_whole_models(diff, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 3}
    state |= {"args": argparse.Namespace(lr=1), "rng_state": [np.random.get_state()]}
    torch.save(state, tmp_path / "a.pt")
    torch.save(model, tmp_path / "whole.pt")
    code, answer = diff(model.state_dict(), tmp_path / "a.pt")
    assert code == 0 and "opt.state, rng_state" in answer["notes"][0]
    assert diff(model.state_dict(), tmp_path / "whole.pt")[1]["status"] == "identical"
    state["opt"]["state"][0]["exp_avg"] += 1
    torch.save(state, tmp_path / "b.pt")
    assert diff(tmp_path / "a.pt", tmp_path / "b.pt")[0] == 0
    answer = diff(tmp_path / "a.pt", tmp_path / "b.pt", "--training-state")[1]
    assert answer["culprit"]["suspect"] == "opt.state.0.exp_avg"


def test_what_cannot_be_read_does_not_pass(diff, tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.eye(3).to_sparse()}, tmp_path / "a.pt")
    for other in tmp_path / "a.pt", {"a": torch.ones(2), "b": torch.eye(3)}:
        code, answer = diff(other, tmp_path / "a.pt")
        assert (code, answer["counts"]["unchecked"]) == (3, 1)


def test_no_code_is_run_and_no_framework_imported(diff, tmp_path):
    torch.save({"x": torch.ones(2), "hook": Opens(tmp_path / "ran")}, a := tmp_path / "a.pt")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Opens(tmp_path / "ran")))
    assert diff(tmp_path, a)[0] == 2
    script = "import sys; from trainprobe.cli.main import main; "
    python("-c", script + "assert not main(sys.argv[1:]) and 'torch' not in sys.modules",
           "diff-weights", a, a, fresh=True)  # fmt: skip
    assert not (tmp_path / "ran").exists()


def test_a_name_with_half_a_surrogate_pair_is_printed(diff, tmp_path):
    torch.save({"a": torch.ones(2), "b\ud800": torch.eye(3).to_sparse()}, a := tmp_path / "a.pt")
    assert diff(a, a)[1]["pairs"][0]["suspect"] == "b\\ud800"


def test_an_index_stays_in_its_folder(diff, tmp_path):
    save_file({"x": torch.ones(2)}, outside := tmp_path / "outside.safetensors")
    (folder := tmp_path / "model").mkdir()
    for name in "../outside.safetensors", str(outside), "..\\outside.safetensors":
        index = json.dumps({"weight_map": {"x": name}})
        (folder / "model.safetensors.index.json").write_text(index)
        assert "outside its folder" in diff(outside, folder)[1]["error"]
    dcp.save({"x": torch.ones(2)}, checkpoint_id=tmp_path / "dcp")
    index = tmp_path / "dcp" / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    assert "outside its folder" in diff(outside, index.parent)[1]["error"]


def test_two_ranks(diff, tmp_path):
    torch.manual_seed(0)
    whole = {"rows": torch.randn(7, 4), "columns": torch.randn(4, 5).bfloat16()}
    whole |= {"one_row": torch.randn(1, 3), "scale": torch.tensor(2.0)}
    torch.save(whole, tmp_path / "whole.pt")
    job, folder = Path(__file__).with_name("distributed_job.py"), tmp_path / "dcp"
    torchrun(2, tmp_path, job, tmp_path / "whole.pt", folder)
    code, answer = diff(whole, folder)
    assert (code, answer["counts"]["same"]) == (0, 4)
    whole["rows"][6, 2] += 1
    assert "at [6, 2]" in diff(whole, folder)[1]["culprit"]["reason"]
    (folder / "__1_0.distcp").unlink()
    assert "missing" in diff(whole, folder)[1]["error"]


@pytest.mark.heavy(but={"family": ["llama"]})
@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "bert"])
def test_stock_models(diff, tmp_path, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    model.bfloat16().save_pretrained(folder := tmp_path / "saved", max_shard_size="20KB")
    code, answer = diff(tmp_path / "model.pt", folder)
    kinds = {kind for pair in answer["pairs"] for kind in pair["explained"]}
    assert code == 0 and kinds >= {"cast", "tied"}, answer["culprit"]
    next(folder.glob("model-00002*")).unlink()
    assert "missing" in diff(tmp_path / "model.pt", folder)[1]["error"]
    next(folder.glob("*.index.json")).unlink()
    assert "shards" in diff(tmp_path / "model.pt", folder)[1]["error"]


@pytest.mark.skipif(not MINDSPORE.is_dir(), reason="needs the samples in ../shared")
def test_what_mindspore_wrote(diff, tmp_path):
    for a, b, count in ("tiny", "tiny", 6), ("dtypes_crc", "dtypes", 5):
        code, answer = diff(MINDSPORE / f"{a}.ckpt", MINDSPORE / f"{b}.safetensors")
        assert (code, answer["counts"]["same"]) == (0, count), answer
    damaged = bytearray((MINDSPORE / "dtypes_crc.ckpt").read_bytes())
    damaged[30] ^= 1
    (tmp_path / "x.ckpt").write_bytes(damaged)
    assert "checksum" in diff(tmp_path / "x.ckpt", tmp_path / "x.ckpt")[1]["error"]


def test_folders_that_are_no_checkpoint(diff, tmp_path):
    assert "holds no checkpoint" in diff(tmp_path, tmp_path)[1]["error"]
    torch.save({"x": torch.ones(1)}, tmp_path / "a.pt")
    shutil.copy(tmp_path / "a.pt", tmp_path / "b.pt")
    assert "several" in diff(tmp_path, tmp_path)[1]["error"]
    assert "Check the path" in diff(tmp_path / "c.pt", tmp_path)[1]["error"]


def test_odd_tensors_give_a_verdict(diff, tmp_path):
    torch.manual_seed(0)
    shapes = [(), (0,), (0, 4), (4, 0), (1,), (1, 1), (1, 4), (4, 1), (4, 4), (8, 4), (2, 4, 8)]
    types = [torch.float64, torch.bfloat16, torch.float8_e5m2, torch.complex64]
    types += [torch.bool, torch.uint8, torch.int64]
    chance = random.Random(0)

    def odd():
        x = torch.randn(chance.choice(shapes)).abs() * chance.choice([0, 1, 9, 1e30, torch.nan])
        return x.to(chance.choice(types))

    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    for _ in range(25):
        weights = {name: odd() for name in "abcdef"}
        torch.save(weights, a)
        torch.save({name: odd() for name in "abcxyz"}, b)
        assert diff(a, b)[0] == 1
        assert diff(a, a)[1]["status"] == "identical"
