"""CANN's kernel dumps. No real one is public, so `readers.cann` writes them by the schema."""

import itertools
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from readers.cann import DTYPES, START, kernel_statistics, tensor, write_kernel

import trainprobe
from support.cann_dumps import dump, other_rounding, scaled
from trainprobe.cli.main import main
from trainprobe.formats.runs import open_run

TIME = "20240101120000"
X = np.linspace(-2, 3, 60, dtype=np.float32).reshape(3, 20)


def values(path):
    """Of the first kernel: its inputs, then its outputs."""
    step = open_run(path).processes[0].step(0)
    return [step.tensor(each) for each in (*step.calls[0].inputs, *step.calls[0].outputs)]


def chain(folder, layout="ND", second=np.exp, x=X, start=0):
    tensors = [x, np.tanh(x), second(np.tanh(x)), 2 * second(np.tanh(x))]
    return [
        write_kernel(folder, name, start + n, [tensor(a, layout)], [tensor(b, layout)])
        for n, (name, a, b) in enumerate(
            zip(("Tanh.a", "Exp.b", "Muls.c"), tensors, tensors[1:], strict=False)
        )
    ]


def status(reference, suspect):
    return trainprobe.compare(reference, suspect, workers=1).status


@pytest.mark.parametrize(
    ("layout", "shape", "how"),
    [
        ("FRACTAL_NZ", (35, 18), {}),
        ("FRACTAL_NZ", (32, 16), {}),
        ("FRACTAL_NZ", (2, 3, 17, 40), {"edge": 32}),
        ("FRACTAL_NZ", (5, 19), {"edge": 8}),
        ("FRACTAL_ZZ", (2, 35, 18), {}),
        ("NC1HWC0", (2, 19, 3, 5), {}),
        ("NC1HWC0", (2, 3, 5, 19), {"order": "NHWC"}),
        ("NC1HWC0", (19,), {"order": "C"}),
        ("NC1HWC0", (3, 19), {"order": "NC"}),
        ("NC1HWC0", (19, 2, 3), {"order": "CHW"}),
        ("NC1HWC0_C04", (2, 3, 4, 5), {"edge": 4}),
        ("NHWC1C0", (2, 19, 3, 5), {}),
        ("C1HWNC0", (2, 19, 3, 5), {}),
        ("NDC1HWC0", (2, 19, 2, 3, 4), {"order": "NCDHW"}),
        ("NDC1HWC0", (2, 2, 3, 4, 19), {"order": "NDHWC"}),
        ("FRACTAL_Z", (20, 35, 3, 2), {}),
        ("FRACTAL_Z", (3, 2, 35, 20), {"order": "HWCN"}),
        ("FRACTAL_Z", (40, 1, 3, 3), {"groups": 40}),
        ("FRACTAL_Z", (60, 24, 2, 1), {"groups": 5}),
        ("FRACTAL_Z_3D", (20, 19, 2, 3, 2), {"order": "NCDHW"}),
    ],
)
def test_layouts_are_undone(tmp_path, layout, shape, how):
    plain = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    given = [tensor(each, layout, padding=np.nan, **how) for each in (plain, -plain)]
    found = values(write_kernel(tmp_path, "Neg.a", 0, given[:1], given[1:]))
    assert np.array_equal(found[0], plain) and np.array_equal(found[1], -plain)


def test_a_tile_is_laid_out_as_ascends_manual_draws_it(tmp_path):
    """Columns of tiles follow each other, and a tile is stored by rows."""
    fields = {"format": 29, "shape": {"dim": [2, 2, 2, 2]}, "original_shape": {"dim": [4, 4]}}
    stored = np.array([0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15], np.int32)
    (found,) = values(write_kernel(tmp_path, "A.a", 0, [], [tensor(stored, fields=fields)]))
    assert found.tolist() == np.arange(16).reshape(4, 4).tolist()


def test_dtypes_and_what_lies_between_the_tensors(tmp_path):
    arrays = [(X * n).astype(getattr(ml_dtypes, x, x)) for n, x in enumerate(DTYPES, 1)]
    arrays += [np.array(2.5, np.float32), np.zeros((0, 3), np.float16)]
    absent = {"data_type": 0, "format": 2}, b""
    tiling = tensor(np.ones(5, np.uint8), fields={"data_type": 0, "input_type": 7})
    given = [absent, tiling, *(tensor(each, spare=32 * bool(each.size)) for each in arrays)]
    path = write_kernel(tmp_path, "A.a", 0, given, [X], workspace=b"log", ending=".bin")
    for found, array in zip(values(path), [*arrays, X], strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )


def test_layouts_padding_and_transdata_make_no_difference(tmp_path):
    chain(tmp_path / "plain")
    chain(tmp_path / "tiled", "FRACTAL_NZ", start=50)
    last = 2 * np.exp(np.tanh(X))
    for time, x, ways in (49, X, ("ND", "FRACTAL_NZ")), (60, last, ("FRACTAL_NZ", "ND")):
        sides = ([tensor(x, way, padding=np.inf)] for way in ways)
        write_kernel(tmp_path / "tiled", f"TransData.t_{time}", time, *sides)
    assert status(tmp_path / "plain", tmp_path / "tiled") in ("identical", "rounding")
    assert trainprobe.find_nonfinite(tmp_path / "tiled").status == "clean"


def test_the_first_wrong_kernel_is_named(tmp_path, capsys):
    chain(tmp_path / "a")
    chain(tmp_path / "b", "FRACTAL_NZ", lambda x: np.exp(x) * np.float32(1.01))
    chain(tmp_path / "c", "FRACTAL_NZ", lambda x: np.where(x > 0.99, np.float32("nan"), x))
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").culprit.op == "Exp.b"
    found = trainprobe.find_nonfinite(tmp_path / "c").culprit
    assert found.op == "Exp.b" and "5 NaN of 60" in found.reason
    assert main(["show", str(tmp_path / "c")]) == 0
    assert re.search(r"Exp\.b +float32\[3, 20\] .* 5 nan", capsys.readouterr().out)


@pytest.mark.parametrize("kernel", ["Cast", "TransData", "TensorMove", "Identity", "Transpose"])
def test_a_kernel_that_only_moves_data_can_be_wrong(tmp_path, kernel):
    write_kernel(tmp_path / "a", f"{kernel}.k", 0, [X], [X])
    write_kernel(tmp_path / "b", f"{kernel}.k", 0, [X], [X[::-1]])
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").culprit.op == f"{kernel}.k"


def test_other_data_is_not_blamed_on_a_kernel(tmp_path):
    chain(tmp_path / "a")
    chain(tmp_path / "b", x=X + 1)
    found = trainprobe.compare(tmp_path / "a", tmp_path / "b").culprit
    assert found.op == "Tanh.a" and "input0 already differs" in found.reason


@pytest.mark.parametrize("change", [{"x": X * 1.02}, {"second": lambda x: np.exp(x) * 1.02}])
def test_a_difference_in_a_later_step_is_found(tmp_path, change):
    for name, step in itertools.product("ab", (0, 1)):
        chain(tmp_path / name / f"step{step}", **(change if (name, step) == ("b", 1) else {}))
    assert status(tmp_path / "a", tmp_path / "b") == "diverged"


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_dump_of_one_side_shows_its_nan(tmp_path, side):
    write_kernel(tmp_path, "Log.a", 0, **{side: [np.where(X > 2, np.nan, X)]})
    write_kernel(tmp_path, "Log.b", 1, **{side: [X]})
    assert trainprobe.find_nonfinite(tmp_path).status == "nonfinite"


@pytest.mark.parametrize(
    ("where", "given", "ranks", "steps"),
    [
        (f"{TIME}/{{rank}}/net/1/{{step}}", "", [0, 1], [0, 1]),
        (f"{TIME}/{{device}}/net/1/{{step}}", TIME, [0, 1], [0, 1]),
        (f"{TIME}/{{device}}/net/1/{{step}}", f"{TIME}/5", [5], [0, 1]),
        (f"{TIME}/{{rank}}/net/1/{{step}}", f"{TIME}/1/net/1/1", [1], [1]),
        ("step{step}/2024010112{step}00{rank}/{rank}", "", [0, 1], [0, 1]),
        ("step{step}/2024010112{step}00{rank}/{rank}", "step1", [0, 1], [1]),
        (f"worldsize2_global_rank{{rank}}/{TIME}/0/graph_1/1/{{step}}", "", [0, 1], [0, 1]),
        ("rank_{rank}/Net/0/{step}", "", [0, 1], [0, 1]),
        ("{device}/net/1/{step}", "", [0, 1], [0, 1]),
    ],
)
def test_folders_give_ranks_and_steps(tmp_path, where, given, ranks, steps):
    for rank, step in np.ndindex(2, 2):
        chain(tmp_path / where.format(rank=rank, device=rank + 4, step=step))
    processes = open_run(tmp_path / given).processes
    assert {rank: x.step_numbers for rank, x in processes.items()} == dict.fromkeys(ranks, steps)


def test_two_dumps_in_one_folder_are_refused(tmp_path):
    for time in TIME, "20240101130000":
        chain(tmp_path / time / "0")
    with pytest.raises(trainprobe.TrainprobeError, match="several kernel dumps"):
        open_run(tmp_path)


def test_long_and_other_names(tmp_path):
    chain(tmp_path / "a")
    first, second, third = chain(tmp_path / "b")
    first.rename(first.with_name(f"{first.name}.4.487.0.0"))
    second.rename(second.with_name("8190215564213330917"))
    (tmp_path / "b/mapping.csv").write_text(f"8190215564213330917,{second.name}\n")
    third.rename(third.with_name(f"Muls.c.2.{START + 2}"))
    (tmp_path / "b/libz.so.1.2.13").write_bytes(b"\x7fELF" + bytes(99))
    assert status(tmp_path / "a", tmp_path / "b") == "identical"
    shutil.copy(tmp_path / "a" / first.name, tmp_path / "renamed")
    assert np.array_equal(values(tmp_path / "renamed")[0], X)


def test_streams_that_overtake_each_other_make_no_difference(tmp_path):
    for name, times in ("a", (1, 2)), ("b", (2, 1)):
        for stream, time in enumerate(times, 2):
            write_kernel(tmp_path / name, f"Muls.m{stream}", time, [X], [X * stream], stream)
        write_kernel(tmp_path / name, "Add.sum", 3, [X * 2, X * 3], [X * 5])
    assert status(tmp_path / "a", tmp_path / "b") == "identical"


@pytest.mark.parametrize("lost", [1, 2])
def test_a_lost_kernel_rules_out_a_pass(tmp_path, lost):
    chain(tmp_path / "a")
    chain(tmp_path / "b")[lost].unlink()
    assert status(tmp_path / "a", tmp_path / "b") == "inconclusive"
    assert status(tmp_path / "b", tmp_path / "a") == "inconclusive"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "longer than"),
        (
            lambda path: write_kernel(path.parent, "A.a", 9, [tensor(X, fields={"data_type": 33})]),
            "hifloat8",
        ),
        (lambda path: write_kernel(path.parent, "Opdebug.Node_OpDebug", 9, [], [X]), "overflow"),
        (lambda path: write_kernel(path.parent, "aclnnAdd_3_L0.Add", 9, [X]), "ends before"),
    ],
)
def test_what_cannot_be_read_rules_out_a_pass(tmp_path, damage, words):
    damage(chain(tmp_path)[1])
    for verdict in trainprobe.find_nonfinite(tmp_path), trainprobe.compare(tmp_path, tmp_path):
        assert verdict.status == "inconclusive" and words in str(verdict)


def test_a_layout_that_is_not_undone_is_named(tmp_path):
    write_kernel(tmp_path, "A.a", 0, [], [tensor(X, fields={"format": 38})])
    assert "FRACTAL_ZN_LSTM" in str(trainprobe.compare(tmp_path, tmp_path))


def test_statistics(tmp_path):
    for name in "ab":
        kernel_statistics(tmp_path / name, 3, faulty=name == "b")
    assert trainprobe.find_nonfinite(tmp_path / "a").status == "clean"
    assert trainprobe.find_nonfinite(tmp_path / "b").culprit.op == "Fused.layer_2"
    assert status(tmp_path / "a", tmp_path / "a") == "rounding"
    assert status(tmp_path / "a", tmp_path / "b") == "diverged"


@pytest.mark.heavy
@pytest.mark.parametrize("sides", [("input", "output"), ("output",)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_inference_of_real_models(tmp_path, dtype, sides):
    given = {"model": "attention", "sides": sides, "steps": 2}
    reference = dump(tmp_path / "a", **given)
    given |= {"dtype": dtype, "tiled": True, "first_call": 7}
    assert status(reference, dump(tmp_path / "b", kernels=other_rounding, **given)) == "rounding"
    assert trainprobe.find_nonfinite(tmp_path / "b").status == "clean"  # despite its masks
    faulty = dump(tmp_path / "c", kernels=scaled("gelu", 1, 1.2), **given)
    assert trainprobe.compare(reference, faulty, workers=1).culprit.op.endswith(".Gelu")


@pytest.mark.heavy
def test_training_of_a_real_model(tmp_path):
    """The bias before the norm has a gradient that is all noise."""
    given = {"trains": True, "steps": 2}
    reference = dump(tmp_path / "a", **given)
    healthy = dump(tmp_path / "b", kernels=other_rounding, tiled=True, **given)
    assert status(reference, healthy) == "rounding"
    for operator, phase in ("threshold_backward", "backward"), ("addcdiv_", "optimizer"):
        faulty = dump(tmp_path / phase, kernels=scaled(operator, 0, 1.1), **given)
        found = trainprobe.compare(reference, faulty, workers=1).culprit
        assert (found.phase, found.op.split(".")[1]) == (phase, operator.title().replace("_", ""))
    given["sides"] = ["output"]
    pair = dump(tmp_path / "c", **given), dump(tmp_path / "d", kernels=other_rounding, **given)
    assert status(*pair) == "inconclusive"


def test_a_function_and_the_kernels_inside_it(tmp_path):
    """By default an aclnn function is dumped around its kernels, each side in a file of its own."""
    for name, number, factor in ("a", 3, 2), ("b", 9, 2), ("c", 9, np.nan):
        call, half, y = f"aclnnMuls_{number}", X.astype(np.float16), X.astype(np.float16) * factor
        files = [
            ("L2.aclnnMuls", [X], []),
            *(("L0.Cast", [X], []), ("L0.Cast", [], [half])),
            *(("L0.Mul", [half], []), ("L0.Mul", [], [y])),
            ("L2.aclnnMuls", [], [y]),
        ]
        for time, (kernel, *sides) in enumerate(files):
            write_kernel(tmp_path / name, f"{call}_{kernel}", time, *sides)
    assert "3 of 3 calls" in str(verdict := trainprobe.compare(tmp_path / "a", tmp_path / "b"))
    assert verdict.status == "identical"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "c").culprit.op == "aclnnMuls_9_L0.Mul"
    assert trainprobe.find_nonfinite(tmp_path / "c").culprit.op == "aclnnMuls_9_L0.Mul"
