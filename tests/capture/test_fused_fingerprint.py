import json
import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from support.fingerprint_cases import assert_agree, noise
from support.paths import ROOT
from trainprobe.capture.device import fused_launch, fused_layout, selftest
from trainprobe.capture.device import scan as device_scan
from trainprobe.capture.device.fingerprint import DeviceFingerprints
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.cli.main import main
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.placement import place
from trainprobe.numerics.probes import disagreement
from trainprobe.schema.errors import TrainprobeWarning

# scripts/test puts it there: on the usual path, every process's PyTorch would load it.
APART = Path(sys.prefix, "triton")
needs_triton = pytest.mark.skipif(
    not (APART.exists() or find_spec("triton")), reason="needs Triton"
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def run(*arguments, **variables):
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(APART)])
    command, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.heavy
@needs_triton
def test_in_the_interpreter():
    cases = "tests/capture/interpreted_kernel.py"
    run("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, TRITON_INTERPRET="1")


@pytest.mark.heavy
@needs_triton
def test_compiles_for_sm_90(tmp_path):
    # One of each shape of code. The others differ from these by a cast.
    types = ["bfloat16", "float64", "int64", "gather"]
    report = run("benchmarks/fused_compile.py", *types, TRITON_CACHE_DIR=str(tmp_path))
    assert report.count("registers  ok") == len(types)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused_launch, "_launchers", {})
    monkeypatch.setitem(sys.modules, "trainprobe.capture.device.fused_kernel", None)


def test_an_import_that_fails_warns_once(without_triton):
    pending, tensors = DeviceFingerprints(), [noise(70), noise(9).half()]
    with pytest.warns(TrainprobeWarning, match="ModuleNotFoundError") as caught:
        for key, tensor in enumerate(tensors):
            pending.add(key, tensor)
    assert len(caught) == 1
    for (_, raw), tensor in zip(pending.collect(), tensors, strict=True):
        assert_agree(decode(raw), decode(fingerprint_host(tensor)))


def test_where_triton_is_tried(monkeypatch):
    def tried():
        monkeypatch.setattr(fused_launch, "_launchers", {})
        names = ("cpu", "cuda:0", "xpu:0", "mps", "meta")
        return [name for name in names if fused_launch.launcher_for(torch.device(name))]

    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(fused_launch, "find_spec", lambda name: None)
    assert tried() == ["cuda:0"]
    monkeypatch.setattr(fused_launch, "find_spec", lambda name: name)
    assert tried() == ["cuda:0", "xpu:0"]
    monkeypatch.setenv(fused_launch.SWITCH, "0")
    assert tried() == []


def test_plans_stay_within_the_kernels_integers():
    def plan(shape, strides):
        return fused_layout.plan_for("float32", shape, strides, place(shape, 0, None))

    large = plan((2**18, 2**18), (2**18, 1))
    assert (large.programs, large.reach) == (fused_layout.MAX_PROGRAMS, 2**36)
    assert large.geometry[:3] == (2**30, 2**30, 1)
    assert plan((2**37,), (1,)) is None
    assert plan((2,), (2**31,)) is None
    assert fused_layout.MAX_PROGRAMS * fused_layout.BANDS <= fused_launch.SCRATCH


def test_the_check_sees_each_field():
    want = decode(fingerprint_host(noise(100)))
    assert disagreement(want, want) == ""
    for name in want.__struct_fields__:
        value = getattr(want, name)
        for other in [value + 1] if isinstance(value, int) else [value + 1e-3, value * math.nan]:
            assert disagreement(msgspec.structs.replace(want, **{name: other}), want) == name
    assert disagreement(msgspec.structs.replace(want, sketch=np.zeros(3)), want) == "sketch"


@pytest.fixture
def small_selftest(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "LARGE_BYTES", 1 << 16)

    def answer(*arguments):
        return main(["selftest", "--device", "cpu", *arguments]), capsys.readouterr().out

    return answer


def test_selftest_passes_and_times(small_selftest):
    code, text = small_selftest("--json")
    result = json.loads(text)
    assert (code, result["status"]) == (0, "passed")
    host, operators = result["kernels"]
    assert host["checked"] > operators["checked"] - selftest._STREAMS > 30
    assert [speed["gb_per_s"] > 0 for speed in host["speeds"]] == [True] * 3


def test_selftest_finds_a_wrong_implementation(small_selftest, monkeypatch):
    monkeypatch.setattr(device_scan, "NAN_WORD", 1)
    code, text = small_selftest()
    assert code == 1 and text.startswith("FAILED")
    assert "wrong: its hash is wrong for extreme values of float32" in text


def test_selftest_does_not_pass_a_kernel_that_never_ran(small_selftest, without_triton):
    code, text = small_selftest()
    assert code == 3
    assert "triton: 0 tensors checked\n  not checked: ModuleNotFoundError" in text


def test_selftest_refuses_a_missing_device(capsys):
    assert main(["selftest", "--device", "cuda:99"]) == 2
    assert "can't use the device 'cuda:99'" in capsys.readouterr().err
