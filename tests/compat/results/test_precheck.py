"""Dumped calls run again. Each worker loads PyTorch, so one run serves several tests."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from support.processes import warm
from trainprobe.compat.results.precheck import output_metrics as metric
from trainprobe.compat.results.precheck.ledger import DETAIL_COLUMNS
from trainprobe.compat.results.precheck.lookup import find_api
from trainprobe.replay.invocation import CannotRunError

pytestmark = warm

FAULTY_KERNELS = """
import os, time, torch

library = torch.library.Library("aten", "IMPL")

def gelu(x, approximate="none"):
    right = x * (1 + torch.erf(x / 2**0.5)) / 2
    return right * 1.01 if x.dtype == torch.float32 else right

library.impl("gelu", gelu, "CPU")
library.impl("sinh", lambda x: os._exit(7), "CPU")
library.impl("cosh", lambda x: time.sleep(60), "CPU")
"""


def scalar(value):
    return {"type": type(value).__name__, "value": value}


@pytest.fixture
def faults(tmp_path):
    path = tmp_path / "faulty_kernels.py"
    path.write_text(FAULTY_KERNELS)
    return path


@pytest.fixture
def dump(write_dump, tensor, call, tmp_path):
    x, leaf = tensor(shape=(8, 16), Norm=6.0), tensor(shape=(8, 16), Norm=6.0, requires_grad=True)
    index = tensor(4, (5,), "torch.int64", Min=0, Mean=None, Norm=None)
    mask = tensor(True, (8, 16), "torch.bool", Min=False, Mean=None, Norm=None)
    entries = {
        "Functional.linear.0.forward": call(leaf, leaf, None, tensor(shape=(8, 8))),
        "Functional.gelu.0.forward": call(x, x),
        "Functional.gelu.1.forward": call(x, x),
        "Tensor.add_.0.forward": call(leaf, x, x, alpha=scalar(2)),
        "Torch.index_select.0.forward": call(x, scalar(0), index, x),
        "Tensor.masked_fill.0.forward": call(x, mask, scalar(float("-inf")), x),
        "Tensor.transpose.0.forward": call(x, scalar(0), scalar(1), x),
        "Tensor.to.0.forward": call(x, {}, tensor(dtype="torch.bfloat16")),
        "Functional.dropout.0.forward": call(x, x),
        "Distributed.all_reduce.0.forward": call(x, x),
        "Torch.save.0.forward": call(x, scalar(str(tmp_path / "written.pt")), None),
        "Torch.exp.0.forward": call(tensor(float("nan")), x),
        "Torch.sum.0.forward": call(x, {}, x),
        "Torch.matmul.0.forward": call(x, x, x),
        "Tensor.add_.0.backward": {"input": [x], "output": [x]},
        "Functional.linear.0.backward": {"input": [tensor(shape=(8, 8))], "output": [x, x]},
    }
    return write_dump("npu", entries)


def statuses(done):
    rows = done.table("accuracy_checking_result_*.csv")
    return {r["API name"]: (r["Forward Test Success"], r["Backward Test Success"]) for r in rows}


def test_check_then_resume_then_second_stage(msprobe, dump, faults, tmp_path):
    command = "acc_check", "-api_info", dump, "-d", "cpu", "--import", faults
    done = msprobe(*command, "-save_error_data")
    skipped = (
        "Functional.dropout Distributed.all_reduce Torch.save Torch.exp Torch.sum Torch.matmul"
    )
    passed = "Torch.index_select Tensor.masked_fill Tensor.transpose Tensor.to"
    expected = {
        **dict.fromkeys(("Functional.linear.0", "Tensor.add_.0"), ("pass", "pass")),
        **dict.fromkeys(("Functional.gelu.0", "Functional.gelu.1"), ("error", "")),
        **{f"{api}.0": ("pass", "") for api in passed.split()},
        **{f"{api}.0": ("SKIP", "") for api in skipped.split()},
    }
    assert statuses(done) == expected
    assert not (tmp_path / "written.pt").exists()
    verdict = done.json("trainprobe_verdict_*")
    assert (verdict["status"], verdict["culprit"]["op"]) == (
        "inaccurate",
        "Functional.gelu.0.forward",
    )
    details = {row["API Name"]: row for row in done.table("accuracy_checking_details_*.csv")}
    assert all(row["Message"] for row in details.values() if row["Status"] != "pass")
    gelu = details["Functional.gelu.0.forward.output.0"]
    assert (gelu["Bench Dtype"], gelu["DEVICE Dtype"]) == ("torch.float64", "torch.float32")
    assert float(gelu[metric.MAX_RELATIVE]) == pytest.approx(0.01, rel=1e-3)
    assert "Functional.linear.0.backward.output.1" in details
    kept = torch.load(done.file("ut_error_data*/Functional.gelu.0.input.0.pt"))
    assert (kept.min(), kept.max()) == (-1, 1)

    result = done.file("accuracy_checking_result_*.csv")
    before = result.read_bytes()
    result.write_bytes(before[: before.index(b"Tensor.transpose") + 20])
    resumed = msprobe(*command, "-csv_path", result, output=done.folder)
    assert result.read_bytes() == before
    assert "Functional.gelu.0.forward" in resumed.out
    assert len(resumed.table("accuracy_checking_details_*.csv")) == len(details)

    # A second device whose gelu is right.
    npu, gpu = done.file("accuracy_checking_details_*.csv"), tmp_path / "gpu.csv"
    for name in "Functional.gelu.0", "Functional.gelu.1":
        healthy = dict.fromkeys((*metric.METRIC_COLUMNS[7:], "trainprobe Error"), 1e-8)
        details[f"{name}.forward.output.0"] |= healthy | {"trainprobe Verdict": "passed"}
    write_details(gpu, details.values())
    compared = msprobe("api_precision_compare", "-npu", npu, "-gpu", gpu)
    rows = {row["API name"]: row for row in compared.table("api_precision_compare_result_*")}
    assert {name: row["Forward Test Success"] for name, row in rows.items()} == {
        name: forward for name, (forward, _) in expected.items()
    }
    assert compared.json("trainprobe_verdict_*")["culprit"]["op"] == "Functional.gelu.0.forward"


def write_details(path, rows, columns=DETAIL_COLUMNS, **form):
    with path.open("w", encoding=form.pop("encoding", "utf-8"), newline="") as file:
        writer = csv.DictWriter(file, columns, **form)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    "form", [{}, {"encoding": "gbk"}, {"encoding": "utf-16", "delimiter": "\t"}]
)
def test_second_stage_standards_on_files_of_msprobe(msprobe, tmp_path, form):
    cases = {
        "Torch.abs.0": ("float32", {metric.UNEQUAL: 0.01}, "error"),
        "Torch.cumsum.0": ("int64", {metric.RMSE: 1}, "pass"),
        "Tensor.__add__.0": ("float16", {metric.OVER_RTOL: 0.001}, "error"),
        "Torch.matmul.0": ("float32", {metric.MEAN_ULP: 63, metric.OVER_ULP: 0.5}, "pass"),
        "Torch.matmul.1": ("bfloat16", {metric.OVER_ULP: 0.002}, "error"),
        "Functional.conv2d.0": ("float16", {metric.THOUSANDTH: 0.99}, "error"),
        "Functional.softmax.0": ("float16", {metric.RMSE: 1.5 * 2**-11}, "warning"),
        "Functional.softmax.1": ("float16", {metric.RMSE: 2.5 * 2**-11}, "error"),
        "Functional.softmax.2": ("float16", {metric.BALANCE: 0.9}, "pass"),
        "Functional.softmax.3": ("float16", {metric.RMSE: "N/A"}, "SKIP"),
    }
    zeros = dict.fromkeys(metric.METRIC_COLUMNS, 0) | {"Status": "pass"}
    healthy = [
        {"API Name": f"{name}.forward.output.0", "DEVICE Dtype": f"torch.{dtype}", **zeros}
        for name, (dtype, _, _) in cases.items()
    ]
    faulty = [row | changed for row, (_, changed, _) in zip(healthy, cases.values(), strict=True)]
    columns = [name for name in DETAIL_COLUMNS if "trainprobe" not in name]
    npu = write_details(tmp_path / "npu.csv", faulty, columns, **form)
    gpu = write_details(tmp_path / "gpu.csv", healthy, columns)
    done = msprobe("api_precision_compare", "-npu", npu, "-gpu", gpu)
    rows = done.table("api_precision_compare_result_*")
    assert [row["Forward Test Success"] for row in rows] == [case[2] for case in cases.values()]
    assert "rests on its standards" in done.out


def test_metrics_follow_the_formulas():
    bench = np.array([1.0, 2.0, 0.0, np.inf], np.float32)
    actual = np.array([1 + 2**-9, 2.0, 2**-12, 1.0], np.float16)
    found = metric.measure(0, actual, bench).metrics
    assert found[metric.MAX_ABS] == 2**-9
    assert (found[metric.MAX_ULP], found[metric.OVER_ULP]) == (2, 0.25)
    assert (found[metric.NONFINITE], found[metric.UNEQUAL], found[metric.BALANCE]) == (
        0.25,
        0.75,
        0.5,
    )
    assert (found[metric.OVER_RTOL], found[metric.OVER_ATOL]) == (0.5, 1)
    assert found[metric.MAX_RELATIVE] == 2**-9 / (1 + 2**-10)


@pytest.mark.parametrize(
    "api",
    "Torch.load Torch.save Torch.hub.load Torch.from_file Torch.manual_seed Torch.compile "
    "Torch.Tensor Torch._C Torch.os.system Torch.distributed.barrier Tensor.__class__ "
    "Tensor.__reduce_ex__ Tensor.apply_ Tensor.set_ Tensor.share_memory_ Tensor.register_hook "
    "Functional.torch Functional.handle_torch_function Aten.from_file Aten.save Aten.name "
    "Aten._print os.system Distributed.send NPU.npu_rms_norm2 VF.load".split(),
)
def test_only_tensor_operators_are_found(api):
    with pytest.raises(CannotRunError):
        find_api(api)


def test_tensor_operators_are_found():
    functional = torch.nn.functional
    expected = {
        "Tensor.__rmul__": torch.Tensor.__rmul__,
        "Tensor.half": torch.Tensor.half,
        "Torch.einsum": torch.einsum,
        "Torch.linalg.vector_norm": torch.linalg.vector_norm,
        "Functional.cross_entropy": functional.cross_entropy,
        "Functional.interpolate": functional.interpolate,
        "Functional.scaled_dot_product_attention": functional.scaled_dot_product_attention,
        "VF.lstm": torch.lstm,
        "Torch.vector_norm": torch.linalg.vector_norm,
        "Torch._foreach_norm": torch._foreach_norm,
        "Aten.addmm": torch.ops.aten.addmm,
    }
    assert {api: find_api(api) for api in expected} == expected


def test_overflows_are_explained(msprobe, write_dump, tensor, call):
    half = tensor(300.0, (64,), "torch.float16", Mean=150.0, Norm=1400.0)
    infinite = tensor(float("inf"))
    entries = {
        "Torch.square.0.forward": call(half, infinite),
        "Torch.div.0.forward": call(tensor(), scalar(0.0), infinite),
        "Torch.tanh.0.forward": call(tensor(), infinite),
        "Torch.tanh.1.forward": call(tensor(), tensor()),
    }
    out = msprobe("run_overflow_check", "-api_info", write_dump("npu", entries), "-d", "cpu").out
    assert "Torch.square.0.forward: float16 overflows: in float32 the result reaches 9e+04" in out
    assert "Torch.div.0.forward: its inputs cause it" in out
    assert "Torch.tanh.0.forward: on cpu it gives no NaN or Inf now" in out
    assert "Torch.tanh.1" not in out


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["-j"], None, "--jit_compile"),
        ([], '{"run_ut": {"white_list": ["conv9d"]}}', "leave no call"),
        ([], '{"Run_UT": {"is_online": "True"}}', "is_online"),
        ([], '{"colour": 1}', "no section"),
        (["-csv_path", "absent.csv"], None, "is not named"),
    ],
)
def test_bad_requests_name_their_cause(msprobe, dump, tmp_path, flags, config, cause):
    if config:
        (tmp_path / "config.json").write_text(config)
        flags = ["-config", tmp_path / "config.json"]
    done = msprobe("-f", "pytorch", "run_ut", "-api_info", dump, *flags)
    assert (done.code, list(done.folder.iterdir())) == (2, [])
    assert cause in done.err


@pytest.mark.heavy
def test_a_missing_device_is_named(msprobe, dump):
    done = msprobe("acc_check", "-api_info", dump, "-d", "97")
    assert (done.code, list(done.folder.iterdir())) == (2, [])
    assert "no device '97'" in done.err


@pytest.mark.heavy
def test_a_crash_or_a_hang_loses_only_its_call(msprobe, write_dump, tensor, call, faults, tmp_path):
    names = [f"Torch.{api}" for api in ("sin.0", "sinh.0", "cosh.0", "cos.0", "cos.1", "tan.0")]
    dump = write_dump("npu", {f"{name}.forward": call(tensor(), tensor()) for name in names})
    config = tmp_path / "config.json"
    config.write_text('{"task": "acc_check", "acc_check": {"black_list": ["TAN"]}}', "utf-16")
    flags = "-n", "2", "-f", "-d", "cpu", "--import", faults, "--timeout", "20", "-config", config
    done = msprobe("multi_acc_check", "-api_info", dump, *flags)
    assert [each for each, _ in statuses(done).values()] == ["pass", "SKIP", "SKIP", "pass"]
    assert done.out.startswith("INCONCLUSIVE")
    assert "it crashed" in done.out and "did not finish" in done.out


@pytest.mark.heavy
@pytest.mark.parametrize(
    "run", ["8.2.0/statistics_mix/golden", "26.2.0/statistics_mix/bf16", "26.2.0/tensor_L1/golden"]
)
def test_healthy_samples_pass(msprobe, samples, run):
    done = msprobe("acc_check", "-api_info", samples / run, "-d", "cpu")
    assert done.out.startswith("ACCURATE"), done.out
    assert ("generated inputs" in done.out) == ("statistics" in run)


@pytest.mark.heavy
def test_script_shows_the_fault(msprobe, dump, faults, tmp_path):
    config, extract = tmp_path / "op.json", tmp_path / "gelu.json"
    given = {"dump_json_path": str(dump), "api_name": "Functional.gelu.1", "iter_times": "3"}
    config.write_text(json.dumps(given | {"extract_api_path": str(extract)}))
    done = msprobe("-f", "pytorch", "op_generate", "-i", config, "-d", "cpu", "--import", faults)
    script = done.file("Functional.gelu.1.forward.py")
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    config.write_text(json.dumps({"extract_api_path": str(extract), "data_mode": "real_data"}))
    assert "were not saved" in msprobe("op_generate", "-i", config, "-d", "cpu").err


@pytest.mark.heavy
def test_backward_script_from_saved_tensors(msprobe, samples, tmp_path):
    config = tmp_path / "op.json"
    dump = samples / "8.2.0/tensor_L1/golden/step0/rank/dump.json"
    given = {"dump_json_path": str(dump), "api_name": "Functional.softmax.0"}
    config.write_text(json.dumps(given | {"propagation": "Backward", "data_mode": "real_data"}))
    done = msprobe("op_generate", "-i", config, "-d", "cpu")
    assert "_softmax_backward_data on cpu, with saved inputs" in done.out
    script = done.file("Functional.softmax.0.backward.py")
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0
