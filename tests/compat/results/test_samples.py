"""The commands on msprobe's own dumps, against the files that it wrote for them."""

import json
import math

import pytest

from trainprobe.compat.results import api


def assert_same_cell(ours, theirs, where):
    if ours != theirs:
        assert ours.endswith("%") == theirs.endswith("%"), where
        left, right = (float(cell.rstrip("%")) for cell in (ours, theirs))
        # msprobe computes tensor metrics in float32.
        assert math.isclose(left, right, rel_tol=2e-6, abs_tol=2e-12), where


def assert_same_table(ours, expected):
    columns = [name for name in ours[0] if name in expected[0]]
    assert columns == list(expected[0])
    assert set(ours[0]) - set(columns) <= {"NPU_Stack_Info", "trainprobe Verdict", "highlight"}
    assert [row["NPU Name"] for row in ours] == [row["NPU Name"] for row in expected]
    for row, theirs in zip(ours, expected, strict=True):
        # msprobe 8 repeats a highlight's message for each input.
        theirs["Err_message"] = "\n".join(dict.fromkeys(theirs["Err_message"].split("\n")))
        for name in columns:
            assert_same_cell(row[name], theirs[name], (row["NPU Name"], name))


def compare_in_8(msprobe, tmp_path, target, reference, *flags):
    inputs = tmp_path / "compare.json"
    inputs.write_text(json.dumps({"npu_path": str(target), "bench_path": str(reference)}))
    return msprobe("-f", "pytorch", "compare", "-i", inputs, *flags)


def file_in(run):
    (path,) = run.glob("step0/*/d*.json")
    return path


@pytest.mark.parametrize(
    ("case", "run"),
    [
        *(("statistics_mix", run) for run in ("scale", "shift", "bf16")),
        *((case, "scale") for case in ("md5_L1", "tensor_L1", "debug")),
    ],
)
def test_tables_of_26(samples, msprobe, table_of, case, run):
    folder = samples / "26.2.0" / case
    done = msprobe("compare", "-tp", file_in(folder / run), "-gp", file_in(folder / "golden"))
    name = "debug_" * (case == "debug") + "compare_result_" + "[0-9]" * 14 + ".csv"
    assert_same_table(done.table(name), table_of(folder / "expected" / f"{run}.csv"))


def test_rows_whose_files_are_missing_say_so(samples, msprobe, table_of):
    folder = samples / "26.2.0" / "tensor_L0"
    done = msprobe("compare", "-tp", folder / "scale/step0", "-gp", folder / "golden/step0")
    pairs = list(zip(done.table(), table_of(folder / "expected/scale.csv"), strict=True))
    kept = [pair for pair in pairs if "blocks.1.attn" in pair[0]["NPU Name"]]
    assert_same_table(*map(list, zip(*kept, strict=True)))
    for row, _ in (pair for pair in pairs if pair not in kept):
        assert row["Cosine"] == "N/A"
        assert "data file is missing" in row["trainprobe Verdict"]
    assert done.json("trainprobe_verdict_*")["culprit"]["module"].startswith("blocks.1.attn")


@pytest.mark.parametrize(("case", "flags"), [("statistics_mix", ["-hl"]), ("tensor_L1", [])])
def test_workbooks_and_advisor_of_8(samples, msprobe, table_of, tmp_path, case, flags):
    folder = samples / "8.2.0" / case
    dumps = file_in(folder / "scale"), file_in(folder / "golden")
    done = compare_in_8(msprobe, tmp_path, *dumps, *flags)
    rows = done.table("compare_result_*.xlsx")
    assert_same_table(rows, table_of(folder / "expected/scale.csv"))
    line, node, advice, *_ = done.file("advisor_*.txt").read_text().splitlines()
    assert node == "Suspect Nodes: Tensor.__mul__.1.forward.input.1"
    blamed = rows[int(line.removeprefix("Line: ")) - 2]
    assert node.endswith(blamed["NPU Name"])
    assert blamed["trainprobe Verdict"].startswith("Culprit")
    assert advice.startswith("Expert Advice: DIVERGED")
    assert "train.py, line 33" in rows[rows.index(blamed) - 1]["NPU_Stack_Info"]
    assert done.table(sheet="trainprobe")[0]["trainprobe Verdict"] == done.out.splitlines()[0]


def test_renumbered_calls_raise_no_alarm(samples, msprobe, tmp_path):
    runs = (samples / "8.2.0/statistics_mix" / run / "step0" for run in ("shift", "golden"))
    done = compare_in_8(msprobe, tmp_path, *runs, "-da")
    assert done.json("diff_analyze_*.json") == {}
    assert done.json("trainprobe_verdict_*")["status"] in ("identical", "rounding")


def test_fuzzy_match_pairs_renumbered_calls(samples, msprobe):
    folder = samples / "26.2.0/statistics_mix"
    rows = msprobe("compare", "-tp", folder / "shift", "-gp", folder / "golden", "-fm")
    rows = rows.table("step0/compare_result_rank0_*.csv")
    unmatched = {row["NPU Name"][:16] for row in rows if row["Bench Name"] == "N/A"}
    assert unmatched == {"Tensor.__mul__.0"}
    assert {row["Max diff"] for row in rows} == {"0", "N/A"}


def test_two_ranks_and_their_merge(samples, msprobe, table_of, tmp_path):
    folder = samples / "26.2.0/two_ranks_diff"
    paths = "-tp", folder / "rankbug/step0", "-gp", folder / "golden/step0"
    done = msprobe("compare", *paths, "--xlsx")
    for rank in 0, 1:
        expected = table_of(folder / f"expected/rank{rank}.csv")
        assert_same_table(done.table(f"compare_result_rank{rank}_*.xlsx"), expected)
    config = tmp_path / "merge.yaml"
    config.write_text("api:\n- Distributed.all_reduce\ncompare_index:\n- Max diff\n- L2norm diff\n")
    merged = msprobe("merge_result", "-i", done.folder, "-config", config)
    for metric in "Max diff", "L2norm diff":
        expected = table_of(folder / f"expected/merge.{metric.replace(' ', '_')}.csv")
        rows = merged.table("multi_ranks_compare_merge_*.xlsx", metric)
        for row, theirs in zip(rows, expected, strict=True):
            assert list(row) == [*theirs, "highlight"]
            for name in theirs:
                assert_same_cell(row[name], theirs[name], name)
    assert "rank 1" in merged.table("multi_*", "trainprobe")[0]["trainprobe Verdict"]


@pytest.mark.parametrize("version", ["8.2.0", "26.2.0"])
def test_first_difference_is_the_planted_call(samples, msprobe, version):
    folder = samples / version / "statistics_mix"
    done = msprobe("compare", "-tp", folder / "scale/step0", "-gp", folder / "golden/step0", "-da")
    (node,) = done.json("diff_analyze_*.json")["rank_0"]
    right = samples / "26.2.0/statistics_mix/expected/scale.diff_analyze.json"
    (expected,) = json.loads(right.read_text())["rank_0"]
    assert (node["op_name"], node["data_info"]) == (expected["op_name"], expected["data_info"])
    assert expected["stack_info"][0] in node["stack_info"]
    entries = done.json("compare_result_rank0_*.json")
    assert entries["Torch.matmul.2.forward"]["is_same"]
    assert not entries[node["op_name"]]["is_same"]
    assert entries[node["op_name"]]["op_items"][1]["NPU Dtype"] == "<class 'float'>"


def test_first_difference_names_the_rank(samples, msprobe):
    folder = samples / "26.2.0/two_ranks_diff"
    paths = "-tp", folder / "rankbug/step0", "-gp", folder / "golden/step0"
    found = msprobe("compare", *paths, "-da").json("diff_analyze_*.json")
    assert list(found) == ["rank_1"]
    assert found["rank_1"][0]["op_name"].startswith(("Tensor.__setitem__", "Functional.linear.7"))
    only = msprobe("compare", *paths, "--rank", "1")
    assert [path.name[:20] for path in only.folder.glob("*.csv")] == ["compare_result_rank1"]


@pytest.mark.parametrize(
    ("command", "run"),
    [
        (["-f", "pytorch", "nan_analyze"], "8.2.0/two_ranks_nan/nan"),
        (["overflow_check"], "26.2.0/two_ranks_nan/nan_with_inf_mask"),
    ],
)
def test_first_nan_is_the_division(samples, msprobe, command, run):
    found = msprobe(*command, "-i", samples / run / "step0").json("anomaly_analyze_*.json")
    right = samples / "8.2.0/two_ranks_nan/expected/anomaly_analyze.json"
    (expected,) = json.loads(right.read_text())["rank_1"]
    assert list(found) == ["rank_1"]
    for key in "op_name", "data_info", "construct_info":
        assert json.dumps(found["rank_1"][0][key]) == json.dumps(expected[key])


def test_no_anomaly_file_without_nan(samples, msprobe):
    done = msprobe("overflow_check", "-i", samples / "26.2.0/statistics_mix/golden/step0")
    assert [path.name[:18] for path in done.folder.iterdir()] == ["trainprobe_verdict"]


@pytest.mark.parametrize("version", ["8.2.0", "26.2.0"])
@pytest.mark.parametrize("flags", [[], ["-f", "pytorch"]])
def test_every_kind_of_value_pairs_with_itself(samples, msprobe, version, flags):
    dump = samples / version / "value_kinds/step0"
    rows = msprobe(*flags, "compare", "-tp", dump, "-gp", dump, "-hl").table()
    assert len(rows) > 40
    assert all(row["NPU Name"] == row["Bench Name"] for row in rows)
    assert not {"error", "warning", "Warning", "No"} & {row.get("Result") for row in rows}


def test_versions_and_tasks_can_be_mixed(samples, msprobe):
    old, new = (samples / v / "statistics_mix/golden/step0" for v in ("8.2.0", "26.2.0"))
    rows = msprobe("compare", "-tp", new, "-gp", old).table()
    assert all(row["Bench Name"] != "N/A" for row in rows if "parameters_grad" in row["NPU Name"])
    tensors = samples / "26.2.0/tensor_L1/golden/step0"
    assert {row["Max diff"] for row in msprobe("compare", "-tp", tensors, "-gp", new).table()} == {
        "0"
    }


def test_python_interface(samples, tmp_path, capsys):
    scale, golden = (samples / "8.2.0/statistics_mix" / run for run in ("scale", "golden"))
    paths = {
        "npu_json_path": str(file_in(scale)),
        "bench_json_path": str(file_in(golden)),
        "stack_json_path": str(file_in(scale).with_name("stack.json")),
        "is_print_compare_log": True,
    }
    verdict = api.compare(paths, tmp_path / "one", stack_mode=True)
    assert verdict.culprit.op == "Tensor.__mul__.1.forward"
    assert str(verdict) in capsys.readouterr().out
    api.compare_distributed(scale / "step0", golden / "step0", tmp_path / "all", auto_analyze=False)
    names = {
        path.relative_to(tmp_path).as_posix().rpartition("_")[0] for path in tmp_path.glob("*/*")
    }
    assert names == {
        *("one/compare_result", "one/advisor", "one/trainprobe_verdict"),
        *("all/compare_result_rank0", "all/trainprobe_verdict"),
    }


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("-lm", "TopLayer: {layers: blocks}\nBlock: {mixer: attn}"),
        ("-cm", "layers: blocks\nmixer: attn"),
    ],
)
def test_a_renamed_model_keeps_its_table_and_culprit(
    samples, msprobe, table_of, tmp_path, flag, text
):
    folder = samples / "26.2.0/statistics_mix"
    for path in file_in(folder / "scale").parent.glob("*.json"):
        renamed = path.read_text().replace(".blocks.", ".layers.").replace(".attn.", ".mixer.")
        (tmp_path / path.name).write_text(renamed)
    (tmp_path / "map.yaml").write_text(text)
    paths = "-tp", tmp_path / "dump.json", "-gp", file_in(folder / "golden")
    done = msprobe("compare", *paths, flag, tmp_path / "map.yaml")
    rows = [row | {"NPU Name": row["Bench Name"]} for row in done.table()]
    assert_same_table(rows, table_of(folder / "expected/scale.csv"))
    culprit = done.json("trainprobe_verdict_*")["culprit"]
    assert (culprit["op"], culprit["module"]) == ("Tensor.__mul__.1.forward", "layers.1.mixer")
    assert "paired nothing" not in done.out
