"""What a page holds, and what its server gives to whom."""

import base64
import csv
import gzip
import http.client
import json
import threading

import numpy as np
import pytest
import torch

import trainprobe
from support.pages import TAG, Block, calls_in, contents, record, written
from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main
from trainprobe.formats.runs import open_run
from trainprobe.viewer import comparison, steps
from trainprobe.viewer.one_run import searched
from trainprobe.viewer.server import Server
from trainprobe.workers.executor import Executor

needs_samples = pytest.mark.skipif(
    not SHARED_SAMPLES.is_dir(), reason="needs the samples in ../shared"
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    record(folder / "reference")
    record(folder / "healthy", dtype=torch.bfloat16)
    record(folder / "faulty", 1.5, torch.bfloat16)
    return folder


def floats(text):
    return np.frombuffer(base64.b64decode(text), "<f4")


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_a_healthy_pair_has_no_cause_or_victim_and_stays_in_the_band(runs, tmp_path):
    index, parts = contents(
        written(tmp_path / "p.html", "compare", runs / "reference", runs / "healthy")
    )
    assert index["summary"]["status"] == "ROUNDING"
    for key in "step/0/0", "step/0/1":
        side = parts[key]["sides"][0]
        assert not calls_in(index, side, "cause") + calls_in(index, side, "victim")
        bounded = [pair for pair in zip(side["level"], side["bound"], strict=True) if all(pair)]
        assert len(bounded) > 50 and all(error <= bound for error, bound in bounded)


def test_the_page_has_the_commands_verdict_and_marks_only_its_line(runs, tmp_path, capsys):
    pair = runs / "reference", runs / "faulty"
    assert main(["compare", *map(str, pair), "--json", "--html", str(tmp_path / "p.html")]) == 1
    assert json.loads(capsys.readouterr().out) == trainprobe.compare(*pair).to_dict()
    index, parts = contents(tmp_path / "p.html")
    ours, call = parts["step/0/0"]["sides"][0], index["culprits"][0]["call"]
    assert set(calls_in(index, ours, "cause")) == {(TAG, "aten.mul")}
    assert ours["level"][call] > 5 * ours["bound"][call]
    assert (TAG, "aten.tanh") in calls_in(index, ours, "victim")
    assert [ours["names"][ours["name"][each]] for each in ours["reads"][call]] == ["Linear output"]
    assert set(ours["micro"]) == {-1, 0, 1}
    assert set(calls_in(index, parts["step/0/1"]["sides"][0], "cause")) == {(TAG, "aten.mul")}


def test_a_causes_error_is_not_shown_as_rounding_further_on(runs, tmp_path):
    index, parts = contents(
        written(tmp_path / "p.html", "compare", runs / "reference", runs / "faulty")
    )
    for key in "step/0/0", "step/0/1":
        side = parts[key]["sides"][0]
        states = [index["states"][state][0] for state in side["state"]]
        errors = [e for e, state in zip(side["level"], states, strict=True) if state == "rounding"]
        assert "behind a cause" in states and 0 < max(errors) < 0.05


def test_a_single_rank_is_compared_once_and_shows_the_same(runs, tmp_path, monkeypatch):
    pair = runs / "reference", runs / "faulty"
    with monkeypatch.context() as patched:
        patched.setattr("trainprobe.analysis.compare.job.rank_reports", None)
        once = contents(written(tmp_path / "p.html", "compare", *pair))
    monkeypatch.setattr(comparison._Kept, "add", lambda kept, report: None)
    assert contents(written(tmp_path / "p.html", "compare", *pair)) == once


def test_source_lines_are_those_of_the_culprits_function(tmp_path):
    run = record(tmp_path / "run", torch.nan, has_gate=True)  # the gate's `forward` lies near
    (culprit,) = contents(written(tmp_path / "p.html", "nan", run))[0]["culprits"]
    lines = culprit["sources"][0]["lines"]
    assert [text.split()[-1] for _, text in lines] == ['id="from-source">', "y.tanh()"]


class Wrapper(torch.nn.parallel.DataParallel):
    def forward(self, x):
        return self.module(x).masked_fill(x > 0, torch.finfo(x.dtype).min)


def test_wrappers_pair_and_masks_and_unrelated_models_are_shown(tmp_path):
    for name, model in ("a", Wrapper(Block(1.0))), ("b", torch.nn.Linear(16, 3)):
        with trainprobe.record(model, tmp_path / name):
            model(torch.randn(4, 16))

    def opened(*names):
        index, parts = contents(
            written(tmp_path / "p.html", "view", *(tmp_path / n for n in names))
        )
        return index, parts["step/0/0"], parts["step/0/0"]["sides"][0]

    assert max(filter(None, opened("a")[2]["level"])) < 100
    index, step, side = opened("a", "a")
    assert not calls_in(index, side, "unchecked")
    assert len(step["modulePairs"]) == len(side["modules"]) == 3
    assert ("", "Wrapper input") in calls_in(index, side, "agrees")
    main(["compare", *[str(tmp_path / "a")] * 2, "--csv", str(tmp_path / "t.csv")])
    assert {row["result"] for row in rows_of(tmp_path / "t.csv")} == {"identical"}
    index, step, side = opened("a", "b")
    assert calls_in(index, side, "unchecked") and not calls_in(index, side, "agrees")
    assert step["modulePairs"] == [] and set(side["level"]) == {None}


def test_a_neighbour_in_a_sequential_is_no_cause(tmp_path):
    for name, share in ("a", 0.0), ("b", 0.3):
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(True), nn.Dropout(share), nn.Linear(64, 2))
        with trainprobe.record(model, tmp_path / name):
            model(torch.randn(4, 8)).sum().backward()
    index, parts = contents(written(tmp_path / "p.html", "view", tmp_path / "a", tmp_path / "b"))
    assert {path for path, _ in calls_in(index, parts["step/0/0"]["sides"][0], "cause")} == {"2"}


@needs_samples
def test_values_without_a_mean_are_not_shown_as_finite(tmp_path):
    index, parts = contents(
        written(tmp_path / "p.html", "nan", SHARED_SAMPLES / "msprobe/26.2.0/xor_L1")
    )
    assert not calls_in(index, parts["step/0/0"]["sides"][0], "plain")
    assert {value[4] for value in parts["tensors/0/0/0/0"]["values"]} == {None}  # the norm


def test_calls_without_values_are_never_shown_as_agreeing(tmp_path):
    pair = [record(tmp_path / name, depth="structure") for name in "ab"]
    index, parts = contents(written(tmp_path / "p.html", "view", *pair))
    side = parts["step/0/0"]["sides"][0]
    assert calls_in(index, side, "unchecked") and not calls_in(index, side, "agrees")


def test_a_file_that_is_full_has_the_culprits_step(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "FILE_CALLS", 1)
    with trainprobe.record(None, tmp_path / "run") as run:
        for divisor in 1, 0, 1:
            (torch.ones(2, requires_grad=True) / divisor).sum().backward()
            run.step()
    index, parts = contents(written(tmp_path / "p.html", "nan", tmp_path / "run"))
    assert [key for key in parts if key.startswith("step")] == ["step/0/1"]
    assert index["steps"] == [0, 1, 2]


@pytest.mark.parametrize("shape", [(), (5,), (3, 700), (300, 7, 130), (1100, 1000)])
def test_one_wrong_element_shows_in_its_cell(tmp_path, shape):
    random = np.random.default_rng(len(shape))
    values = np.asarray(random.normal(size=shape), np.float32)
    np.save(tmp_path / "a.npy", values)
    wrong = int(random.integers(values.size))
    values.flat[wrong] += 3
    np.save(tmp_path / "b.npy", values)
    parts = contents(written(tmp_path / "p.html", "view", tmp_path / "a.npy", tmp_path / "b.npy"))[
        1
    ]
    ((picture,),) = [part["pictures"] for key, part in parts.items() if key.startswith("pictures")]
    heat, width = floats(picture["heat"]).reshape(picture["cells"]), (shape or (1,))[-1]
    cell = np.array(divmod(wrong, width)) * heat.shape // (values.size // width, width)
    assert np.argwhere(heat).tolist() == [cell.tolist()]
    assert heat.max() == pytest.approx(3, rel=1e-5)
    assert [sum(counts) for counts in picture["counts"]] == [values.size] * 2


def test_a_nan_on_one_side_leaves_no_figure_that_reads_as_a_match(tmp_path, capsys):
    model = torch.nn.Identity()
    for name, values in ("a", torch.ones(3)), ("b", torch.tensor([1, torch.nan, 1])):
        np.save(tmp_path / f"{name}.npy", values)
        torch.save({"weight": values}, tmp_path / f"{name}.pt")
        with trainprobe.record(model, tmp_path / name) as run:
            run.save("value", values)
    for command, ending, *options in [
        ("compare", ".npy"),
        ("diff-weights", ".pt"),
        ("compare", "", "--saved-values"),
    ]:
        pair, table = (tmp_path / f"{name}{ending}" for name in "ab"), tmp_path / "t.csv"
        page = written(tmp_path / "p.html", command, *pair, *options, "--csv", table)
        shown, (row,) = capsys.readouterr().out + str(contents(page)), rows_of(table)
        assert "NaN or Inf on one side only" in shown and "cosine 1" not in shown
        assert "later difference" not in shown
        assert not any(map(row.get, ("cosine", "distance", "max_abs_error", "relative_error")))


@pytest.mark.parametrize("command", ["nan", "show", "ranks"])
def test_commands_on_one_run_write_a_page(runs, tmp_path, command):
    index, parts = contents(written(tmp_path / "p.html", command, runs / "healthy"))
    assert calls_in(index, parts["step/0/0"]["sides"][0], "plain")


@needs_samples
@pytest.mark.parametrize(
    ("paths", "status"),
    [
        ("msprobe/26.2.0/tensor_L0/golden msprobe/26.2.0/tensor_L0/scale", "DIVERGED"),
        ("msprobe/26.2.0/monitor", "SPIKE"),
        ("mindspore/graph_dump_train", "CLEAN"),
        ("profiles/ascend/torch-db-level1", "COMMUNICATION-BOUND"),
    ],
)
def test_other_tools_files(tmp_path, paths, status):
    index, parts = contents(
        written(tmp_path / "p.html", "view", *(SHARED_SAMPLES / p for p in paths.split()))
    )
    assert index["summary"]["status"] == status
    assert any("problem" not in part for part in parts.values())


def test_the_server_wants_its_token_and_its_own_name_and_has_no_files(runs):
    subject = searched(open_run(runs / "healthy"), None, Executor())[1]
    with Server(subject, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert server.server_address[0] == "127.0.0.1"

        def get(path, host="localhost:9000", token=server.token):
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request("GET", f"{path}?token={token}", headers={"Host": host})
            response = connection.getresponse()
            return response.status, response.read()

        try:
            assert b"CLEAN" in get("/")[1]
            assert json.loads(gzip.decompress(get("/data/step/0/1")[1]))["sides"]
            assert "problem" in json.loads(gzip.decompress(get("/data/step/0/7")[1]))
            for path in "/", "/data/step/0/1":
                assert {get(path, token=t)[0] for t in ("", server.token[:-1], "%ff")} == {403}
                assert {get(path, h)[0] for h in ("example.test", "localhost.test:80", "")} == {403}
            others = "/data/../rank0.trainprobe", str(runs), "/data/step/0", "/data/tensors/0/0/5/0"
            assert {get(path)[0] for path in others} == {404}
        finally:
            server.shutdown()


def test_a_notebook_shows_the_verdict_as_text(runs):
    shown = trainprobe.compare(runs / "reference", runs / "faulty")._repr_html_()
    assert ">DIVERGED<" in shown and "&lt;script&gt;" in shown
    assert "<script" not in shown and "<img" not in shown
