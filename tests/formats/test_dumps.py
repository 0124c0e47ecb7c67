"""Real dumps of msprobe 8 and 26, read by the one engine."""

import copy
import json
import random
import shutil

import pytest

import trainprobe
from support.checks import command
from support.paths import SHARED_SAMPLES
from support.processes import python, warm
from support.toy import assert_healthy
from trainprobe.compat.results.items import Dump
from trainprobe.formats.msprobe import entries, unparsed
from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.runs import open_run

SAMPLES = SHARED_SAMPLES / "msprobe"
pytestmark = [
    warm,
    pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the samples in ../shared"),
]

OLD, NEW = SAMPLES / "8.2.0", SAMPLES / "26.2.0"
GOLDEN = [OLD / "statistics_mix/golden", NEW / "statistics_mix/golden"]
SCALE = "Tensor.__mul__.1.forward"


def only(folder, name="dump.json"):
    (path,) = folder.rglob(name)
    return path


def edited(source, target, change, name="dump.json"):
    path = only(shutil.copytree(source, target), name)
    content = json.loads(path.read_text())
    path.write_text(json.dumps(change(content) or content, indent=1))
    return target


@pytest.mark.parametrize("reference", GOLDEN, ids=["8", "26"])
@pytest.mark.parametrize("version", [OLD, NEW], ids=["8", "26"])
def test_scale_is_placed_and_nothing_else(reference, version):
    verdict = trainprobe.compare(reference, version / "statistics_mix/scale")
    found = verdict.culprit
    assert (found.module, found.op, found.phase, found.line) == (
        "blocks.1.attn",
        SCALE,
        "forward",
        33,
    )
    assert found.reason == "the scalar is 0.5303 here and 0.3536 in the reference"
    assert not verdict.further


@pytest.mark.parametrize("reference", GOLDEN, ids=["8", "26"])
@pytest.mark.parametrize(
    "suspect",
    [
        *("8.2.0/statistics_mix/shift", "8.2.0/recompute", "26.2.0/md5_L1/golden"),
        *(f"26.2.0/statistics_mix/{name}" for name in ("golden", "shift", "bf16")),
    ],
)
def test_healthy_dumps_raise_no_alarm_and_say_what_they_cannot_show(reference, suspect):
    verdict = trainprobe.compare(reference, SAMPLES / suspect)
    assert verdict.status == "rounding" and "another order" in str(verdict), verdict
    assert trainprobe.find_nonfinite(SAMPLES / suspect).status == "clean"


@pytest.mark.parametrize("case", ["26.2.0/md5_L1", "8.2.0/tensor_L1", "26.2.0/tensor_L1"])
def test_other_modes(case):
    for reference in SAMPLES / case / "golden", GOLDEN[0]:
        assert trainprobe.compare(reference, SAMPLES / case / "scale").culprit.op == SCALE
    assert trainprobe.compare(*[SAMPLES / case / "golden"] * 2).status == "identical"


def test_modules_with_missing_files():
    for reference in NEW / "tensor_L0/golden", *GOLDEN:
        verdict = trainprobe.compare(reference, NEW / "tensor_L0/scale")
        assert verdict.culprit.module == "blocks.1.attn"
        assert "119 of its 139 tensor files are missing" in str(verdict)
    assert trainprobe.compare(*[NEW / "tensor_L0/golden"] * 2).status == "inconclusive"


def test_other_order_is_placed_where_it_is_first_read():
    found = trainprobe.compare(GOLDEN[1], NEW / "statistics_mix/layout").culprit
    assert found.op == "Functional.linear.5.forward" and "another order" in found.reason


def test_saved_values():
    assert (
        trainprobe.compare(NEW / "debug/golden", NEW / "debug/scale").culprit.op
        == "mlp_out.1.debug"
    )


def test_two_ranks():
    verdict = trainprobe.compare(NEW / "two_ranks_diff/golden", NEW / "two_ranks_diff/rankbug")
    assert (verdict.culprit.rank, verdict.culprit.op) == (1, "Tensor.__setitem__.0.forward")
    assert not verdict.further
    for run in OLD / "two_ranks_nan/nan", NEW / "two_ranks_nan/nan_with_inf_mask":
        found = trainprobe.find_nonfinite(run).culprit
        assert (found.rank, found.op) == (1, "Tensor.__truediv__.0.forward")


@pytest.mark.parametrize("name", ["26.2.0/killed", "8.2.0/mindspore_structure"])
def test_dump_without_values_never_passes(name):
    assert trainprobe.compare(SAMPLES / name, SAMPLES / name).status == "inconclusive"
    assert trainprobe.compare(GOLDEN[1], SAMPLES / name).status == "inconclusive"
    assert trainprobe.find_nonfinite(SAMPLES / name).status == "inconclusive"


def test_checksums_alone(tmp_path):
    def flip(dump):
        dump["data"]["Functional.gelu.1.forward"]["output"][0]["md5"] = "0x1"

    xor = NEW / "xor_L1"
    assert (
        trainprobe.compare(xor, edited(xor, tmp_path / "a", flip)).culprit.op
        == "Functional.gelu.1.forward"
    )
    assert trainprobe.compare(GOLDEN[1], xor).status == "inconclusive"
    assert trainprobe.find_nonfinite(xor).status == "inconclusive"


@pytest.mark.parametrize("levels_up", range(4))
@pytest.mark.parametrize("other_levels_up", [0, 3])
def test_any_level_of_the_folders(levels_up, other_levels_up):
    reference, suspect = only(GOLDEN[0]), only(NEW / "statistics_mix/scale")
    paths = [reference, *reference.parents][levels_up], [suspect, *suspect.parents][other_levels_up]
    assert trainprobe.compare(*paths).culprit.op == SCALE


def test_chosen_steps_and_ranks_are_compared_whatever_their_numbers(tmp_path):
    shutil.copytree(only(GOLDEN[1]).parent, tmp_path / "step0" / "rank3")
    verdict = trainprobe.compare(tmp_path / "step0/rank3", only(NEW / "statistics_mix/scale"))
    assert verdict.culprit.op == SCALE


def test_second_run_into_one_path_is_named(tmp_path):
    for name in "proc1", "proc2":
        shutil.copytree(only(GOLDEN[1]).parent, tmp_path / "step0" / name)
    with pytest.raises(trainprobe.TrainprobeError, match="proc1, proc2"):
        trainprobe.find_nonfinite(tmp_path)


def test_older_form_of_stacks(tmp_path):
    def ungroup(stacks):
        return {name: frames for names, frames in stacks.values() for name in names}

    suspect = edited(NEW / "statistics_mix/scale", tmp_path / "a", ungroup, "stack.json")
    assert trainprobe.compare(GOLDEN[1], suspect).culprit.line == 33


@pytest.mark.parametrize(
    ("file", "is_the_users"),
    [
        ("/src/tools/msprobe/pytorch/hook_module/wrap_tensor.py", False),
        ("msprobe/core/dump/hook_manager.py", False),
        ("C:\\mstt\\msprobe\\mindspore\\cell_processor.py", False),
        ("/usr/lib/python3/dist-packages/ptdbg_ascend/hook_module/wrap_torch.py", False),
        ("/src/pytorch/torch/nn/modules/linear.py", False),
        ("/home/me/msprobe/layers.py", True),
        ("/home/me/msprobe/pytorch/net/layers.py", True),
        ("/home/me/torch/layers.py", True),
    ],
)
def test_wrappers_outside_site_packages_are_not_the_users_line(tmp_path, file, is_the_users):
    def wrap(stacks):
        for _, frames in stacks.values():
            frames.insert(0, f"File {file}, line 9, in wrapper, \n return call(*args)")

    suspect = edited(NEW / "statistics_mix/scale", tmp_path / "a", wrap, "stack.json")
    assert trainprobe.compare(GOLDEN[1], suspect).culprit.line == (9 if is_the_users else 33)


def test_other_optimizer_shows_in_the_next_steps_weights(tmp_path):
    def two_steps(name, moved):
        def update(dump):
            for entry in dump["data"].values():
                for weight in entry.get("parameters", {}).values():
                    weight.update({key: weight[key] + moved for key in ("Max", "Min", "Mean")})

        shutil.copytree(
            NEW / "tensor_L0/golden", tmp_path / name, ignore=shutil.ignore_patterns("*.pt")
        )
        edited(tmp_path / name / "step0", tmp_path / name / "step1", update)
        return tmp_path / name

    reference = two_steps("a", 1e-3)
    assert trainprobe.compare(reference, two_steps("b", 1.02e-3)).culprit is None
    found = trainprobe.compare(reference, two_steps("c", 3e-3)).culprit
    assert found.step == 1 and "optimizer" in found.reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dump_that_an_editor_saved(tmp_path, encoding):
    path = only(shutil.copytree(NEW / "statistics_mix/scale", tmp_path / "a"))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert trainprobe.compare(GOLDEN[1], path).culprit.op == SCALE


@pytest.mark.parametrize("name", ["26.2.0/value_kinds", "26.2.0/statistics_mix/scale"])
def test_truncated_file_yields_its_whole_entries(tmp_path, monkeypatch, name):
    monkeypatch.setattr(entries, "_CHUNK", 5000)
    text, path = only(SAMPLES / name).read_text(), tmp_path / "dump.json"
    whole = json.dumps(list(json.loads(text)["data"].items()))
    for end in random.Random(0).sample(range(200, len(text) - 8), 40):
        path.write_text(text[:end])
        read = JsonEntries(path, "data")
        found = list(read)
        assert whole.startswith(json.dumps(found)[:-1])
        assert len(found) == text[:end].count("\n  }") and "cut short" in read.problem
    path.write_text(text[: len(text) // 8])
    assert trainprobe.compare(path, path).status == "inconclusive"


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("sample", ["value_kinds", "statistics_mix/golden"])
def test_values_left_as_text_read_as_parsed_ones_do(tmp_path, monkeypatch, version, sample):
    def read(indent):  # on one line, every entry is parsed in full
        path = tmp_path / "dump.json"
        path.write_text(json.dumps(dump, indent=indent).replace('"beyond"', "1e999"))
        (process,) = open_run(path).processes.values()
        step = process.step(*process.step_numbers)
        return repr((step.calls, step.values, step.tables, list(Dump(path))))

    monkeypatch.setattr(unparsed, "_REMEMBERED", 5)
    dump = json.loads(only(version / sample).read_text(), parse_constant=lambda _: "beyond")
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 1, "Min": 0}
    odd = [
        {"input_args": [[tensor, None], {"a": tensor}], "output": tensor},
        {"input_args": [{**tensor, "Max": "beyond"}], "input_kwargs": {"type": tensor}},
        {"input_args": [{"type": "str", "value": "\ud800"}, {**tensor, "shape": [-1]}]},
    ]
    for number, entry in enumerate(odd * 2):
        dump["data"][f"Torch.odd.{number}.forward"] = entry
    assert read(1) == read(None)


@pytest.mark.parametrize("with_parents", [True, False])
@pytest.mark.parametrize("whole", [*GOLDEN, NEW / "md5_L1/golden"], ids=["8", "26", "L1"])
def test_cut_is_no_divergence(tmp_path, whole, with_parents):
    text = only(whole).read_text()
    if with_parents:
        shutil.copy(only(whole, "construct.json"), tmp_path)
    for end in range(len(text) // 25, len(text) - 8, len(text) // 11):
        (tmp_path / "dump.json").write_text(text[:end])
        for pair in (whole, tmp_path), (tmp_path, whole):
            assert trainprobe.compare(*pair).status == "inconclusive"


def test_calls_pair_where_one_dump_lacks_its_parents(tmp_path):
    shutil.copy(only(NEW / "statistics_mix/bf16"), tmp_path)
    verdict = trainprobe.compare(GOLDEN[1], tmp_path)
    assert (verdict.status, "lead to nothing" in str(verdict)) == ("rounding", False)


@pytest.mark.parametrize(
    ("reading", "writing", "cause"),
    [({"parse_int": float}, {}, "not integers"), ({}, {"sort_keys": True}, "sorted")],
)
def test_dump_that_a_tool_rewrote_names_the_cause(tmp_path, reading, writing, cause):
    content = json.loads(only(GOLDEN[1]).read_text(), **reading)
    (tmp_path / "dump.json").write_text(json.dumps(content, **writing))
    verdict = trainprobe.compare(GOLDEN[1], tmp_path)
    assert (verdict.status, cause in str(verdict)) == ("inconclusive", True)


def test_damaged_values_raise_nothing_but_our_error(tmp_path):
    chance, source = random.Random(0), json.loads(only(GOLDEN[0]).read_text())
    junk = [None, [], {}, "x", -1, 1e999, float("nan"), [[]], {"type": 3}, 10**400, True]
    for _ in range(25):
        dump = json.loads(json.dumps(source))
        for _ in range(40):
            holder, key = dump["data"], chance.choice(list(dump["data"]))
            while isinstance(inner := holder[key], dict | list) and inner and chance.random() < 0.9:
                holder, key = (
                    inner,
                    chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner))),
                )
            holder[key] = copy.deepcopy(chance.choice(junk))
        (tmp_path / "dump.json").write_text(json.dumps(dump))
        assert str(trainprobe.compare(GOLDEN[0], tmp_path)) and str(
            trainprobe.find_nonfinite(tmp_path)
        )


@pytest.mark.parametrize("name", ["../../../../outside.pt", "ABSOLUTE", "link.pt", "..\\x.pt"])
def test_file_name_cannot_lead_outside(tmp_path, name):
    source = NEW / "tensor_L1/golden"
    outside = shutil.copy(
        only(source, "Torch.matmul.0.forward.input.0.pt"), tmp_path / "outside.pt"
    )

    def redirect(dump):
        given = str(outside) if name == "ABSOLUTE" else name
        dump["data"]["Torch.matmul.0.forward"]["input_args"][0]["data_name"] = given

    suspect = edited(source, tmp_path / "run", redirect)
    (only(suspect).parent / "dump_tensor_data" / "link.pt").symlink_to(outside)
    assert "1 of its" in str(trainprobe.compare(source, suspect))


def test_other_commands(tmp_path, capsys):
    run = NEW / "tensor_L1/golden"
    assert command(capsys, "show", GOLDEN[1])[1]["tree"][1]["module"] == "emb"
    calls = command(capsys, "show", run, "--module", "*")[1]["calls"]
    assert (
        command(capsys, "show", run, "--call", calls[1]["call"])[1]["op"]
        == "Torch.matmul.0.forward"
    )
    assert command(capsys, "export", run, "-o", tmp_path / "a.csv")[1]["rows"] > 30
    assert command(capsys, "ranks", NEW / "two_ranks_diff/golden")[0] == 0
    code, error = command(capsys, "check", run)
    assert code == 2 and "trainprobe msprobe acc_check" in error["error"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The samples' own script, recorded by trainprobe."""
    folder = tmp_path_factory.mktemp("recorded")
    for plant in "none", "scale":
        program = SAMPLES / "train.py", "unused", "--task", "none", "--plant", plant
        python("-m", "trainprobe", "run", "-o", plant, *program, cwd=folder)
    return folder


@pytest.mark.parametrize("case", ["8.2.0/statistics_mix", "26.2.0/statistics_mix", "26.2.0/md5_L1"])
def test_dump_against_a_run(recorded, case):
    golden, scale = SAMPLES / case / "golden", SAMPLES / case / "scale"
    assert_healthy(trainprobe.compare(golden, recorded / "none"))
    assert_healthy(trainprobe.compare(recorded / "none", golden))
    assert trainprobe.compare(golden, recorded / "scale").culprit.module == "blocks.1.attn"
    found = trainprobe.compare(recorded / "none", scale).culprit
    assert found.module == "blocks.1.attn" or found.op == SCALE
    assert_healthy(trainprobe.compare(recorded / "none", NEW / "statistics_mix/bf16"))
