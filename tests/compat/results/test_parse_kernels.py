"""msprobe's parse tool on CANN's kernel dumps."""

import io
import math
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from readers.cann import laid_out, tensor, write_kernel

import trainprobe

IMAGE = np.linspace(-1, 2, 2 * 19 * 3 * 4, dtype=np.float32).reshape(2, 19, 3, 4)


@pytest.fixture
def parse(msprobe, monkeypatch, tmp_path):
    def run(*lines):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return msprobe("-f", "pytorch", "parse")

    return run


def two_kernels(folder, factor=1, layout="NC1HWC0", start=0, dtype=np.float32):
    x = IMAGE.astype(dtype)
    y = (np.abs(x) * factor).astype(dtype)
    for time, (name, *sides) in enumerate([("Abs.a", x, y), ("Neg.b", y, -y)], start):
        write_kernel(folder, name, time, *([tensor(each, layout)] for each in sides))


def loaded(folder, pattern):
    (path,) = folder.rglob(pattern)
    return np.load(path)


@pytest.mark.parametrize(
    ("option", "ending", "expected"),
    [
        ("", "", IMAGE),
        ("-f NCHW", ".2x19x3x4", IMAGE),
        ("-f nhwc", ".2x3x4x19", IMAGE.transpose(0, 2, 3, 1)),
        ("-f HWCN", ".3x4x19x2", IMAGE.transpose(2, 3, 1, 0)),
        ("-f FRACTAL_Z", ".24x1x16x16", laid_out(IMAGE, "FRACTAL_Z")),
        ("-f stored", ".2x2x3x4x16", laid_out(IMAGE, "NC1HWC0")),
    ],
)
def test_dc(parse, tmp_path, option, ending, expected):
    path = write_kernel(tmp_path / "a", "Abs.a", 0, [tensor(IMAGE, "NC1HWC0")], [np.ones(3)])
    done = parse(*[f"dc -n {path} {option} -cmp_path /absent"] * 2)
    assert done.code == 0
    found = loaded(tmp_path / "parse_data/dump_convert", f"{path.name}.input.0{ending}.npy")
    assert np.array_equal(found, expected)
    assert ("1 tensors cannot be put into" in done.out) == (option not in ("", "-f stored"))


def test_conversion_goes_on_after_a_damaged_file_and_keeps_foreign_ones(parse, tmp_path):
    two_kernels(tmp_path / "a")
    first, _ = sorted((tmp_path / "a").iterdir())
    whole = first.read_bytes()
    first.write_bytes(whole[:-9])
    done = parse("dc -n a -out b")
    assert done.code == 2 and "1 files were not converted" in done.err
    (target,) = (tmp_path / "b").glob("*output*")
    assert trainprobe.find_nonfinite(tmp_path / "b").status == "inconclusive"
    assert trainprobe.compare(tmp_path / "b", tmp_path / "b").status == "inconclusive"
    first.write_bytes(whole)
    assert parse("dc -n a -out b").code == 0
    assert trainprobe.find_nonfinite(tmp_path / "b").status == "clean"
    np.save(target, np.ones(2))
    assert "--overwrite" in parse("dc -n a -out b").err


def test_parse_of_26_writes_pt_files(msprobe, tmp_path):
    two_kernels(tmp_path / "0", dtype=ml_dtypes.bfloat16)
    found = torch.load(msprobe("parse", "-d", tmp_path).file("0/Abs.a.*.input.0.pt"))
    assert torch.equal(found, torch.from_numpy(IMAGE).bfloat16())


def test_vc_of_dumps(parse, tmp_path, table_of):
    two_kernels(tmp_path / "a", layout="ND")
    two_kernels(tmp_path / "b", 1.5, start=40)
    write_kernel(tmp_path / "b", "Exp.c", 50, [], [IMAGE])
    assert "Abs.a" in parse("vc -m b -g a").out
    rows = table_of(next(tmp_path.glob("parse_data/compare_result/result_*.csv")))
    rows = {row["TensorIndex"]: row for row in rows}
    assert float(rows["a:input:0"]["MaxAbsoluteError"]) == 0
    expected = {
        "CosineSimilarity": 1,
        "MaxAbsoluteError": 1,
        "AccumulatedRelativeError": IMAGE.size / 2,
        "RelativeEuclideanDistance": 0.5,
        "MeanAbsoluteError": np.abs(IMAGE).mean() / 2,
        "RootMeanSquareError": math.sqrt((IMAGE**2).mean()) / 2,
        "MeanRelativeError": 0.5,
    }
    assert {x: float(rows["a:output:0"][x]) for x in expected} == pytest.approx(expected, 1e-5)
    assert rows["c:output:0"]["CompareFailReason"] == "only in the target dump"


def test_cad_and_then_vc(parse, tmp_path, table_of):
    two_kernels(tmp_path / "a")
    two_kernels(tmp_path / "b", 1.5, start=40)
    done = parse("cad -m a -out x", "cad -m b -out y", "vc -m y -g x -out results")
    assert np.array_equal(loaded(tmp_path / "x", "a/1700000000000000/*.input.0.npy"), IMAGE)
    assert "DIVERGED" in done.out and "Abs.a" in done.out
    rows = table_of(next(tmp_path.glob("results/batch_compare_*.csv")))
    assert [row["Md5 Consistency"] for row in rows] == ["True", "False", "False", "False"]
    assert float(rows[1]["Max Relative Error"]) == pytest.approx(0.5)


def test_converted_dumps_keep_their_devices_steps_names_and_precision(parse, tmp_path):
    for name, dtype in ("a", np.float32), ("b", ml_dtypes.bfloat16):
        for device, step in np.ndindex(2, 2):
            folder = tmp_path / name / f"20240101120000/{device}/net/1/{step}"
            two_kernels(folder, dtype=dtype)
            write_kernel(folder, f"Fill.{'long' * 52}", 5, [], [np.ones(2, dtype)])
    assert parse("cad -m b -out x", "dc -n b -out y").code == 0
    for name in "xy":
        verdict = trainprobe.compare(tmp_path / "a", tmp_path / name, workers=1)
        assert verdict.status == "rounding" and "12 of 12 calls" in str(verdict)


def test_pt_shows_a_kernels_tensors(parse, tmp_path):
    path = write_kernel(tmp_path, "Abs.a", 0, [tensor(IMAGE, "NC1HWC0")])
    out = parse(f"pt -n {path}").out
    assert "input.0: Shape: [2, 19, 3, 4]" in out and "NC1HWC0 [2, 2, 3, 4, 16]" in out


@pytest.mark.parametrize("order", ["NHWC", "NCHW", ""])
def test_an_order_of_axes_is_taken_from_the_file_or_said_to_be_a_guess(msprobe, tmp_path, order):
    x = np.random.default_rng(0).normal(size=(2, 7, 7, 7)).astype(np.float32)
    stated = {"original_op": {"name": "a", "format": int(order == "NHWC")}} if order else {}
    for name, layout in ("a", "ND"), ("b", "NC1HWC0"):
        made = partial(tensor, layout=layout, order=order or "NCHW")
        write_kernel(tmp_path / name, "Relu.z", 0, [], [made(x, fields=stated)])
        write_kernel(tmp_path / name, "Neg.b", 1, [made(x)], [made(-x, fields=stated)])
    verdict = trainprobe.compare(tmp_path / "a", tmp_path / "b")
    done = msprobe("parse", "-d", tmp_path / "b", "-t", "npy")
    assert verdict.status == "identical"
    assert np.array_equal(np.load(done.file("Neg.b.*.input.0.npy")), x)
    assert ["several orders" in text for text in (str(verdict), done.out)] == [not order] * 2


@pytest.mark.parametrize("kinds", [["pt"], ["npy", "pt"]])
def test_pt_files_are_compared_as_the_dump_that_they_were(msprobe, tmp_path, kinds):
    for name, factor in ("a", 1), ("b", 1.5):
        two_kernels(tmp_path / name, factor, dtype=ml_dtypes.bfloat16)
        write_kernel(tmp_path / name, f"Fill.{'long' * 52}", 5, [], [np.ones(2)])
        for kind in kinds:
            msprobe("parse", "-d", tmp_path / name, "-t", kind, output=tmp_path / f"{name}_pt")
    verdict = trainprobe.compare(tmp_path / "a", tmp_path / "a_pt")
    assert verdict.status == "identical" and "3 of 3 calls" in str(verdict)
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b_pt").culprit.op == "Abs.a"
