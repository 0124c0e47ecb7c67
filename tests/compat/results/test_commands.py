"""The commands on small dumps that the tests write."""

import io
import json
import subprocess
import sys

import numpy as np
import openpyxl
import pytest
import torch

from support.pages import contents
from trainprobe.cli.main import main
from trainprobe.compat.results import table
from trainprobe.compat.results.element_metrics import tensor_metrics
from trainprobe.formats.tables import read_records
from trainprobe.report import workbooks
from trainprobe.report.tables import write_csv
from trainprobe.schema.errors import TrainprobeWarning

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "gbk"]


def save(path, text, encoding="utf-8"):
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return path


def partners(done):
    return {row["NPU Name"]: row["Bench Name"] for row in done.table()}


@pytest.fixture
def ported(write_dump, tensor, call):
    """One model in two frameworks, whose names and argument order differ."""

    def dump(name, api, child, outer, swap):
        a, b, c = tensor(1.0), tensor(2.0, Norm=3.0), tensor(3.0, Norm=4.0)
        entries = {f"{api}.0.forward": call(*((b, a) if swap else (a, b)), c)}
        entries |= {f"{child}.forward.0": call(a, c), f"{outer}.forward.0": call(a, c)}
        names = list(entries)
        return write_dump(name, entries, parents=dict(zip(names, [*names[1:], None], strict=True)))

    ours = dump("ms", "Mint.mul", "Cell.mlp.映射.Dense", "Cell.mlp.ParallelMLP", True)
    theirs = dump("pt", "Torch.mul", "Module.mlp.fc1.Linear", "Module.mlp.MLP", False)
    return "compare", "-tp", ours, "-gp", theirs


CHILD = "Cell.mlp.映射.Dense.forward.0.output.0", "Module.mlp.fc1.Linear.forward.0.output.0"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("-dm", "{}: {}\n".format(*CHILD)),
        ("-dm", "{}: {}\n".format(*CHILD).upper()),
        ("-cm", "mlp.映射.Dense: mlp.fc1.Linear\n"),
        ("-cm", "MLP.映射.dense: MLP.FC1.linear\n"),
        ("-cm", "映射: fc1\nDense: Linear\n"),
        ("-lm", "ParallelMLP:\n  映射: fc1\n"),
    ],
)
def test_mappings_pair_a_renamed_module(msprobe, ported, tmp_path, flag, text, encoding):
    done = msprobe(*ported, flag, save(tmp_path / "map.yaml", text, encoding))
    assert partners(done)[CHILD[0]] == CHILD[1]
    assert "paired nothing" not in done.out


def test_without_a_mapping_nothing_is_guessed(msprobe, ported):
    assert set(partners(msprobe(*ported)).values()) == {"N/A"}


def test_api_mapping_moves_arguments(msprobe, ported, tmp_path):
    first = "Mint.mul.0.forward.input.0"
    assert partners(msprobe(*ported, "-am"))[first] == "Torch.mul.0.forward.input.0"
    text = "- MS_API: Mint.mul\n  pt_api: Torch.mul\n  ms_args: ['0', 1]\n  pt_args: [1, 0]\n"
    done = msprobe(*ported, "-am", save(tmp_path / "api.yaml", text))
    assert partners(done)[first] == "Torch.mul.0.forward.input.1"
    assert done.table()[0]["Max diff"] == "0"


def test_layer_mapping_pairs_calls_within_their_module(msprobe, ported, tmp_path):
    done = msprobe(*ported, "-lm", save(tmp_path / "map.yaml", "ParallelMLP: {映射: fc1}"))
    assert "N/A" not in partners(done).values()


def test_a_mapping_that_pairs_nothing_is_named(msprobe, ported, tmp_path):
    done = msprobe(*ported, "-cm", save(tmp_path / "map.yaml", "mlp.fc1.Linear: mlp.映射.Dense"))
    assert "'mlp.fc1.Linear' paired nothing" in done.out


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("-dm", "a: [b, c]", "line 1: this is not a pair"),
        ("-cm", "", "holds no mapping"),
        ("-lm", "Block: fc1", "no children"),
        ("-am", "- {ms_api: a, pt_api: b, ms_args: [0, 1], pt_args: [0]}", "differ in length"),
        ("-am", "- {ms_api: a}", "pt_api is missing"),
    ],
)
def test_bad_mappings_name_the_cause(msprobe, ported, tmp_path, flag, text, cause):
    done = msprobe(*ported, flag, save(tmp_path / "map.yaml", text))
    assert done.code == 2
    assert cause in done.err and "map.yaml" in done.err


@pytest.fixture
def pair(write_dump, tensor, call):
    def entries(high):
        return {f"Torch.neg.{n}.forward": call(tensor(), tensor(high)) for n in range(3)}

    return write_dump("目标", entries(9.0)), write_dump("bench", entries(1.0))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_input_file_as_people_save_it(msprobe, pair, tmp_path, encoding):
    text = f'{{\n"NPU_Path": "{pair[0]}",\n"bench_path": "{pair[1]}",\n"stack_path": null,\n}}'
    done = msprobe(
        "-f", "pytorch", "compare", "-i", save(tmp_path / "in.json", text, encoding), "-c"
    )
    assert done.table("compare_result_*.xlsx")[1]["Result"] == "Warning"
    assert not list(done.folder.glob("advisor*"))


def test_a_misspelt_key_gets_its_nearest(msprobe, pair, tmp_path):
    text = json.dumps({"npu_pth": str(pair[0]), "bench_path": str(pair[1])})
    with pytest.warns(TrainprobeWarning, match="nearest known key is 'npu_path'"):
        done = msprobe("compare", "-i", save(tmp_path / "in.json", text))
    assert "npu_path is missing" in done.err


def test_graph_commands_write_the_viewers_page(msprobe, pair, tmp_path):
    done = msprobe("graph_visualize", "-tp", pair[0], "-gp", pair[1], "-oc", "--file_type", "db")
    assert contents(done.file("compare_*.html"))[0]["summary"]["status"] == "DIVERGED"
    assert contents(done.file("build_*.html"))[0]["summary"]["status"] == "CLEAN"
    given = {"npu_path": str(pair[1]), "parallel_merge": {"npu": {"rank_size": 1, "tp": 1}}}
    (tmp_path / "i.json").write_text(json.dumps(given), "utf-16")
    done = msprobe("-f", "pytorch", "graph", "-i", tmp_path / "i.json", "-cs")
    assert "step/0/0" in contents(done.file("build_*.html"))[1] and "not merged" in done.out


def test_a_finding_exits_with_0_and_json_has_it(msprobe, pair):
    done = msprobe("compare", "-tp", pair[0], "-gp", pair[1], "--json")
    printed = json.loads(done.out)
    assert (done.code, printed["status"]) == (0, "diverged")
    assert sorted(printed["files"]) == sorted(map(str, done.folder.iterdir()))


def test_a_second_comparison_keeps_the_first(msprobe, pair, tmp_path):
    for _ in range(2):
        msprobe("compare", "-tp", pair[0], "-gp", pair[1], output=tmp_path / "out")
    assert len(list(tmp_path.glob("out/compare_result_*.csv"))) == 2


def test_a_truncated_dump_gives_its_whole_entries(msprobe, pair):
    text = pair[0].read_text()
    pair[0].write_text(text[: text.index("Torch.neg.2") + 60])
    done = msprobe("compare", "-tp", pair[0], "-gp", pair[1])
    assert len(done.table()) == 4
    assert "cut short or damaged after 2 whole entries" in done.out


def test_steps_of_a_whole_run(msprobe, write_dump, tensor, call, tmp_path):
    entries = {"Torch.neg.0.forward": call(tensor(), tensor())}
    for name, step in ("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 1):
        write_dump(name, entries, where=f"step{step}/rank0")
    command = "compare", "-tp", tmp_path / "a", "-gp", tmp_path / "b"
    done = msprobe(*command, "--step", "1-2")
    assert [path.parent.name for path in done.folder.rglob("*.csv")] == ["step1"]
    assert "no table for step 2, rank 0" in done.out
    assert "no step and rank in common" in msprobe(*command, "--rank", "3").err


def test_a_file_name_cannot_leave_the_dump(msprobe, write_dump, tensor, call, tmp_path):
    np.save(tmp_path / "outside.npy", np.ones((2, 3)))
    entries = {"Torch.neg.0.forward": call(tensor(data_name="../../../../outside.npy"))}
    dump = write_dump("a", entries, task="tensor")
    dump.with_name("dump_tensor_data").mkdir()
    assert msprobe("compare", "-tp", dump, "-gp", dump).table()[0]["Cosine"] == "N/A"


def test_element_metrics_at_their_edges():
    inf, nan = np.inf, np.nan
    assert tensor_metrics(np.array([inf, nan, 1]), np.array([-inf, nan, 1.0])) == (1, 0, 0, 0, 1, 1)
    assert tensor_metrics(np.array([nan, 1]), np.array([inf, 1])) is None
    assert tensor_metrics(np.zeros(2), np.zeros(2)).cosine == 1
    assert tensor_metrics(np.ones(2), np.zeros(2)).cosine == "Nan"
    assert tensor_metrics(np.ones(1), np.ones(1)).cosine == "unsupported"


TEXTS = [
    'a "b", c',
    "x\ny",
    "C:\\n\\",
    "<r>&%b%",
    "]\n[",
    "null",
    "列",
    "\0\ud800",
    "",
    "1e5",
    ",a,",
    '","',
    ", ",
]
FORMULAS = ["=1+1", " @x", "\n-2", "\uff1dSUM(A1)", "\u3000+1"]


@pytest.mark.parametrize("text", TEXTS + FORMULAS, ids=ascii)
def test_text_stays_text(tmp_path, table_of, text):
    rows = [["plain", -1.5]] * 20 + [[text, 2], ["last", float("-inf")]]
    shown = text.replace("\0\ud800", "\\x00\\ud800")
    for count in 21, 22:
        write_csv(tmp_path / "t.csv", ["a", "b"], rows[:count])
        workbooks.write_xlsx(
            tmp_path / "t.xlsx", {"S": (["a", "b"], [(r, 0) for r in rows[:count]])}
        )
        assert table_of(tmp_path / "t.csv")[20] == {"a": "'" * (text in FORMULAS) + shown, "b": "2"}
        cell, number = openpyxl.load_workbook(tmp_path / "t.xlsx").active[22]
        assert (cell.value or "", number.value) == (shown, 2)
        assert cell.data_type != "f"
    assert {table_of(path)[21]["b"] for path in tmp_path.iterdir()} == {"-inf"}


def test_a_full_sheet_goes_on_in_another(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "EXCEL_ROWS", 4)
    workbooks.write_xlsx(tmp_path / "t.xlsx", {"S": (["n"], [([n], 0) for n in range(7)])})
    assert openpyxl.load_workbook(tmp_path / "t.xlsx").sheetnames == ["S", "S (2)", "S (3)"]
    assert [row["n"] for row in read_records(tmp_path / "t.xlsx", "n")] == list("0123456")


def test_merge_reads_workbooks_that_others_saved(msprobe, tmp_path):
    for rank in 10, 2:
        book = openpyxl.Workbook()
        book.active.append(["NPU Name", "Bench Name", "Cosine", "MaxRelativeErr"])
        book.active.append(["Distributed.send.0.forward.input.0", None, rank / 10, "N/A"])
        book.save(tmp_path / f"compare_result_rank{rank}_20250101000000.xlsx")
    config = save(tmp_path / "m.yaml", "API: distributed.send\nCompare_Index: [cosine]\n", "utf-16")
    (row,) = msprobe("merge_result", "-i", tmp_path, "-config", config).table("multi_*", "Cosine")
    assert list(row.items())[1:3] == [("rank2", "0.2"), ("rank10", "1")]
    save(config, "api: [Distributed]\ncompare_index: [Max diff]")
    assert "no 'Max diff'" in msprobe("merge_result", "-i", tmp_path, "-config", config).err


def test_parse_converts_both_ways(msprobe, tmp_path):
    values = torch.arange(6.0).reshape(2, 3).T.bfloat16()
    torch.save(values, tmp_path / "x.0.pt")
    (tmp_path / "Add.add.1.2.3").write_bytes(b"\1")
    done = msprobe("parse", "-d", tmp_path, "-t", "npy")
    assert np.load(done.file("x.0.npy")).tolist() == values.tolist()
    assert "Add.add.1.2.3, were not converted" in done.out
    back = msprobe("parse", "-d", done.folder, "-t", "pt")
    assert torch.equal(torch.load(back.file("x.0.pt")), values.float())
    assert "over another" in msprobe("parse", "-d", tmp_path, output=tmp_path).err


def test_parse_prompt(msprobe, pair, tmp_path, monkeypatch):
    a, b = tmp_path / "a.npy", tmp_path / "b.pt"
    np.save(a, np.array([1, 2, 3, 5], np.float32))
    torch.save(torch.tensor([1.0, 2, 3, 4]), b)
    lines = f"pt -n {a}\ncn -m {a} -g {b}\npk -f {pair[1]} -n Torch.neg.1\ncad -m x\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    done = msprobe("-f", "pytorch", "parse")
    for part in "Max: 5  Min: 1", "[3] 5 against 4", "ErrorPer: 0.25", "DIVERGED", "neg.1.forward":
        assert part in done.out
    assert "x does not exist" in done.err


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("monitor -i x --y", "monitor"),
        ("graph_visualize -tp a -gp b --rank_size 8 4 --tp 8 4", "two parallel layouts"),
        ("config_check -vc a b", "--verl-compare"),
        ("offline_dump", "offline_dump"),
        ("compare -tp a -gp b -m atb", "--mode atb"),
        ("compare -tp a -gp b --config c.json", "--config"),
        ("compare -tp a -gp b --backend fsdp", "--consistent_check"),
        ("-f mindspore run_ut -api_info a", "MindSpore"),
        ("multi_run_ut -api_info a -n 65", "-n is 65"),
        ("compare -tp a", "two dumps"),
        ("compare -tp absent -gp b", "absent does not exist"),
    ],
)
def test_refusals_name_what_is_refused(arguments, name, capsys):
    assert main(["msprobe", *arguments.split()]) == 2
    assert name in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    code = "import sys, trainprobe.cli.parser as p; p.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "trainprobe.compat"} & set(loaded)


@pytest.mark.parametrize("flags", [[], ["-f", "pytorch"]])
def test_the_short_way_gives_the_same_rows(msprobe, write_dump, tensor, call, monkeypatch, flags):
    def entries(noise):
        chance, errors = np.random.default_rng(0), np.random.default_rng(1)

        def value():
            size = errors.choice([0, 0, 1e-7, 1e-4, 1e-2, 0.4]) * noise
            high = float(chance.choice([0, 2, 2, 2, 2, 3e3, np.inf])) * (1 + size)
            usual = tensor(high, Norm=2 + size)
            odd = None, {"type": "int", "value": 3}, tensor(7, dtype="torch.int64", Norm=None)
            return (*odd, *[usual] * 9)[chance.integers(12)]

        names = (f"Tensor.{api}.{n}.forward" for n in range(100) for api in ("add", "to"))
        return {name: call(value(), value(), value()) for name in names}

    paths = "-tp", write_dump("a", entries(1)), "-gp", write_dump("b", entries(0))
    short = msprobe(*flags, "compare", *paths, "-hl").table()
    monkeypatch.setattr(table.PlainRows, "of", lambda *_: [])
    for ours, theirs in zip(short, msprobe(*flags, "compare", *paths, "-hl").table(), strict=True):
        for name, cell in ours.items():
            assert cell == theirs[name] or float(cell.rstrip("%")) == float(
                theirs[name].rstrip("%")
            )
