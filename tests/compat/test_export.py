import json

import pytest
import torch

import trainprobe
from support.dumping import Net, agrees, batch, document, dump, entries, saved
from trainprobe.cli.main import main


def export(run, folder, capsys):
    code = main(["export", str(run), "--format", "msprobe", "-o", str(folder), "--json"])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_a_plain_run_exports_the_entries_of_level_l0_and_says_so(tmp_path, capsys, depth):
    models = Net(), Net()
    for model in models:
        model.block.act.inplace = False
    with trainprobe.record(models[0], tmp_path / "run", depth=depth, tensors="last"):
        models[0](batch()).square().sum().backward()
    code, answer = export(tmp_path / "run", tmp_path / "out", capsys)
    assert (code, answer["level"]) == (0, "L0")
    assert "module level" in answer["notes"][0]
    exported, direct = entries(tmp_path / "out"), dump(tmp_path / "a", level="L0", model=models[1])
    assert exported.keys() == direct.keys()
    for name, entry in direct.items():
        if ".backward." in name and exported[name]["output"] == [None]:
            del entry["output"]
        assert agrees(entry, exported[name]), name
    assert document(tmp_path / "out", "construct.json") == document(
        tmp_path / "a", "construct.json"
    )
    result = exported["Module.last.Linear.forward.0"]["output"][0]
    assert torch.equal(saved(tmp_path / "out", result), models[0](batch()))


def test_a_run_recorded_through_the_interface_exports_its_apis(tmp_path, capsys):
    model = Net()
    with trainprobe.record(model, tmp_path / "run"):
        direct = dump(tmp_path / "dump", "tensor", model=model)
    for source in "run", "dump":
        _, answer = export(tmp_path / source, tmp_path / f"{source}.out", capsys)
        assert (answer["level"], answer["notes"]) == ("mix", [])
        assert entries(tmp_path / f"{source}.out") == direct
    assert saved(tmp_path / "run.out", direct["Tensor.sum.0.forward"]["output"][0]) > 0
    with trainprobe.record(model, tmp_path / "run", overwrite=True):
        model(batch())
    assert export(tmp_path / "run", tmp_path / "again", capsys)[1]["level"] == "L0"
    code, answer = export(tmp_path / "run", tmp_path / "again", capsys)
    assert (code, "not an empty folder" in answer["error"]) == (2, True)
