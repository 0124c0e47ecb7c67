"""The ways in which verl, MindSpeed, ms-swift and vllm-ascend drive a debugger."""

import json
import os

import psutil
import pytest
import torch
from torch import nn

import trainprobe
from support.dumping import Net, batch, debugging, entries
from support.processes import python
from trainprobe.compat import PrecisionDebugger
from trainprobe.compat.dumping.debugger import close

FORWARD = "Module.0.Linear.forward.{}".format
GRAPH_DUMPERS = """
from msprobe.pytorch import AclGraphDumper, acl_save, set_fx_dump_config, set_ge_dump_config
from msprobe.pytorch.aclgraph_dump import acl_stat

for each in AclGraphDumper, acl_save, acl_stat, set_fx_dump_config, set_ge_dump_config:
    try:
        each("config.json")
    except Exception as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def no_debugger_is_left():
    yield
    close("pytorch")


def layer(width):
    return nn.Sequential(nn.Linear(4, width))


def stage(debugger, folder, model, rows=1):
    debugger.service.config.dump_path = str(folder)
    debugger.start(model)
    model(torch.ones(rows, 4)).sum().backward()
    debugger.stop()


def results(folder, step=0):
    found = entries(folder, step=step).items()
    return {name: entry["output"][0]["shape"] for name, entry in found if "forward" in name}


@pytest.mark.parametrize("resets", [True, False])
def test_each_stage_of_each_step_has_its_own_dump(tmp_path, resets):
    models = {"ref": layer(3), "actor": layer(2)}
    with debugging(tmp_path, level="L0") as debugger:
        for step in 1, 2:
            for name, model in models.items():
                stage(debugger, tmp_path / f"step_{step}" / name, model, rows=step)
                if resets:
                    debugger.service.reset_status()
    for step in 1, 2:
        for name, width in ("ref", 3), ("actor", 2):
            folder = tmp_path / f"step_{step}" / name
            assert results(folder) == {FORWARD(0): [step, width]}
            gradients = entries(folder)["Module.0.Linear.parameters_grad.0"]
            assert gradients["weight"][0]["shape"] == [width, 4]
    assert not (tmp_path / "step0").exists()
    with pytest.raises(trainprobe.TrainprobeError, match=r"such as .*step_1.actor"):
        trainprobe.find_nonfinite(tmp_path)


def test_stages_keep_their_folders_while_the_steps_count(tmp_path):
    """MindSpeed-RL's way."""
    debugger = PrecisionDebugger(task="statistics", level="L0", step=["1-2"], dump_path=tmp_path)
    models = {"reference": layer(3), "update": layer(2)}
    for step in range(4):
        assert debugger.service.current_iter == step
        for name, model in models.items():
            debugger.service.first_start = True
            stage(debugger, tmp_path / name, model, rows=step + 1)
            assert not debugger.service.first_start
            debugger.service._reset_status()
        debugger.step()
    for name, width in ("reference", 3), ("update", 2):
        assert sorted(os.listdir(tmp_path / name)) == ["step1", "step2"]
        assert results(tmp_path / name, step=2) == {FORWARD(0): [3, width]}


def test_a_step_that_comes_back_to_a_folder_adds_to_it(tmp_path):
    with debugging(tmp_path, "tensor", "L0") as debugger:
        for rows in 1, 2:
            stage(debugger, tmp_path / "ref", layer(3), rows)
            stage(debugger, tmp_path / "actor", layer(2), rows)
    assert results(tmp_path / "ref") == {FORWARD(0): [1, 3], FORWARD(1): [2, 3]}
    assert trainprobe.compare(tmp_path / "actor", tmp_path / "actor").status == "identical"


def test_a_stage_that_is_repeated_after_a_reset_keeps_both_dumps(tmp_path):
    model = layer(2)
    for name, first in ("a", 1.0), ("b", 1.0), ("c", 2.0):
        with debugging(tmp_path / name, level="mix") as debugger:
            for value in first, 1.0:
                debugger.start(model)
                model(torch.full((1, 4), value)).sum().backward()
                debugger.stop()
                debugger.service.reset_status()
    assert {FORWARD(1), "Module.0.Linear.parameters_grad.1"} < set(entries(tmp_path / "a"))
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "rounding"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "c").status == "diverged"


def test_a_dump_that_has_replaced_another_cannot_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("trainprobe.compat.dumping.dumper._MOST_LEFT", 1)
    with debugging(tmp_path, level="L0") as debugger:
        for name in "ab":
            stage(debugger, tmp_path / name, layer(2))
        with pytest.warns(UserWarning, match="replaced by a later one"):
            stage(debugger, tmp_path / "a", layer(2))
    verdict = trainprobe.compare(tmp_path / "a", tmp_path / "a")
    assert verdict.status == "inconclusive" and "replaced an earlier dump" in str(verdict)


def test_stages_that_are_left_keep_no_file_open(tmp_path):
    with debugging(tmp_path, level="L0") as debugger:
        for step in range(5):
            stage(debugger, tmp_path / str(step), layer(2))
        assert sum(str(tmp_path) in each.path for each in psutil.Process().open_files()) == 1


def test_each_worker_of_a_process_constructs_the_debugger(tmp_path):
    assert PrecisionDebugger._instance is None
    workers = {}
    for names in ["actor"], ["critic", "actor"]:
        for name in names:
            folder = tmp_path / name
            workers[name] = workers.get(name) or PrecisionDebugger(dump_path=folder, level="L0")
            stage(workers[name], folder, layer(len(name)))
        PrecisionDebugger._instance.step()
    assert results(tmp_path / "actor", step=1) == {FORWARD(0): [1, 5]}
    assert results(tmp_path / "critic", step=1) == {FORWARD(0): [1, 6]}


def test_a_dump_under_way_stays_in_its_folder(tmp_path):
    model = layer(2)
    with debugging(tmp_path, level="L0") as debugger:
        debugger.start(model)
        debugger.config.dump_path = tmp_path / "next"
        assert debugger.service.config.dump_path == str(tmp_path / "next")
        model(torch.ones(1, 4))
        debugger.start(model)
        model(torch.ones(2, 4))
    assert results(tmp_path) == {FORWARD(0): [1, 2]}
    assert results(tmp_path / "next") == {FORWARD(0): [2, 2]}


def test_saved_values_follow_the_folder(tmp_path):
    with debugging(tmp_path, level="debug") as debugger:
        for name in "ab":
            debugger.service.config.dump_path = tmp_path / name
            debugger.save(torch.ones(2), name)
    assert [list(entries(tmp_path / x, "debug.json")) for x in "ab"] == [
        ["a.0.debug"],
        ["b.0.debug"],
    ]


def test_each_stage_has_its_own_run_of_operators(tmp_path):
    with debugging(tmp_path, level="L2") as debugger:
        for name, rows in ("a", 1), ("b", 1), ("c", 2):
            torch.manual_seed(0)
            stage(debugger, tmp_path / name, layer(2), rows)
            debugger.service.reset_status()
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "identical"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "c").status != "identical"


def test_a_run_of_operators_is_not_replaced_silently(tmp_path):
    with debugging(tmp_path, level="L2") as debugger:
        for name in "ab":
            stage(debugger, tmp_path / name, layer(2))
        with pytest.warns(UserWarning, match="earlier steps are replaced"):
            stage(debugger, tmp_path / "a", layer(2))


def test_other_settings_are_not_silently_ignored(tmp_path):
    with debugging(tmp_path, level="L0") as debugger:
        with pytest.warns(UserWarning, match="service.config.level has no effect"):
            debugger.service.config.level = "L1"
        assert (debugger.config.level, debugger.config.list) == ("L0", [])
        with pytest.raises(AttributeError, match="has no 'data_collector'"):
            debugger.service.data_collector  # noqa: B018
        with pytest.raises(trainprobe.TrainprobeError, match="dump_path"):
            debugger.service.config.dump_path = None
        stage(debugger, tmp_path, layer(2))


def test_a_debugger_that_is_constructed_in_each_step_with_model_chunks(tmp_path):
    """ms-swift's way."""
    chunks = [Net()]
    for _ in range(2):
        debugger = PrecisionDebugger(dump_path=str(tmp_path), level="mix", model=chunks)
        debugger.start()
        chunks[0](batch()).sum().backward()
        debugger.stop()
        debugger.step()
    assert "Module.0.first.Linear.backward.0" in entries(tmp_path, step=1)


def test_a_server_passes_its_schedule(tmp_path):
    """vllm-ascend's way, in eager mode."""
    (path := tmp_path / "config.json").write_text(
        json.dumps({"task": "statistics", "level": "L0", "dump_path": str(tmp_path)})
    )
    debugger, model = PrecisionDebugger(str(path)), layer(2)
    for schedule in {"a": 3, "b": 2}, {"a": 1}:
        debugger.start(model, scheduled_tokens=schedule)
        with torch.inference_mode():
            model(torch.ones(sum(schedule.values()), 4))
        debugger.stop()
        debugger.step()
    assert [results(tmp_path, step)[FORWARD(0)] for step in (0, 1)] == [[5, 2], [1, 2]]


def test_graph_dumpers_are_refused_by_name_with_the_way_round(tmp_path):
    (tmp_path / "serve.py").write_text(GRAPH_DUMPERS)
    lines = python("-m", "trainprobe", "run", "serve.py", cwd=tmp_path).stdout.splitlines()
    ways = "--enforce-eager", "Debugger.save", "Debugger.save", "data_dump", "enable_dump"
    names = "AclGraphDumper", "acl_save", "acl_stat", "set_fx_dump_config", "set_ge_dump_config"
    for line, name, way in zip(lines, names, ways, strict=True):
        assert line.startswith(name) and way in line


def test_the_service_tells_where_the_dump_stands(tmp_path):
    """A logger beside vllm-ascend's dump asks before each `stop`."""
    debugger = PrecisionDebugger(level="L0", step=[3, "5-6"], dump_path=tmp_path)
    service, model, seen = debugger.service, layer(2), []
    assert (service.model, service.dump_iter_dir, service.current_rank) == (None, None, None)
    debugger.set_init_step(4)
    for _ in range(4):
        debugger.start(model, rank_id=1)
        model(torch.ones(4))
        seen.append((service.loop, service.primitive_switch, service.should_stop_service))
        debugger.stop()
        debugger.step()
    assert seen == [(0, False, False), (1, True, False), (2, True, False), (3, False, True)]
    assert (service.model, service.init_step, service.current_rank) == (model, 4, 1)
    assert (service.dump_iter_dir, service.current_pid) == (str(tmp_path / "step6"), os.getpid())


def test_steps_in_which_nothing_ran_are_left_out(tmp_path):
    model = layer(2)
    plans = {"a": [0, 1, 0, 1, 0], "busy": [0, 1, 1, 1, 0], "bad": [0, 1, 0, 2, 0], "idle": [0, 0]}
    for name, plan in plans.items():
        with debugging(tmp_path / name, "tensor", "L0") as debugger, torch.no_grad():
            for value in plan:
                debugger.start(model)
                if value:
                    model(torch.full((1, 4), float(value)))
                debugger.stop()
                debugger.step()

    def status(a, b):
        return trainprobe.compare(tmp_path / a, tmp_path / b, workers=1).status

    assert (status("a", "a"), status("a", "bad")) == ("identical", "diverged")
    assert trainprobe.find_nonfinite(tmp_path / "a").status == "clean"
    for pair in ("a", "busy"), ("busy", "a"), ("idle", "idle"), ("a/step0", "a/step0"):
        assert status(*pair) == "inconclusive", pair
    (last,) = (tmp_path / "a/step4").glob("*/dump.json")
    last.write_text('{"task": "tensor", "level": "L0", "data": {}}')  # as a killed msprobe's
    assert status("a", "a") == "inconclusive"


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_backward_is_not_blamed_for_a_forward_pass_in_another_folder(tmp_path, level):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 8)
    for name, factor in ("a", 1), ("b", 1), ("c", 2):
        with debugging(tmp_path / name / "forward", level=level) as debugger:
            debugger.start(model)
            loss = model(x * factor).sum()
            debugger.stop()
            debugger.service.config.dump_path = tmp_path / name / "backward"
            debugger.start(model)
            loss.backward()
            debugger.stop()
    same, other = (
        trainprobe.compare(tmp_path / "a/backward", tmp_path / name / "backward") for name in "bc"
    )
    assert same.status == "rounding"
    assert other.status == "inconclusive" and "its forward inputs are missing" in str(other)
