"""The CUDA kernel's source and its launches, with the CPU in the place of the GPU."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import trainprobe
from support.paths import TESTS
from support.processes import needs_compiler
from support.runs import find, mlp, steps_of, train
from trainprobe.capture.device import cuda_driver, cuda_scans, proofs, trials
from trainprobe.capture.device.child import Result, Status
from trainprobe.capture.device.cuda_driver import ELEMENTS
from trainprobe.capture.device.cuda_scans import CUDA
from trainprobe.capture.native import build
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics import probes
from trainprobe.numerics.fingerprint import decode
from trainprobe.schema.errors import TrainprobeWarning

pytestmark = needs_compiler
CPU, STREAM = torch.device("cpu"), 0x5EED
NVRTC = [
    path
    for folder in (Path(sys.prefix, "nvrtc"), Path(torch.__file__).parents[1])
    for path in folder.glob("nvidia/*/lib/libnvrtc.so.*")
]


class Driver:
    """The stand-in's variables, as attributes."""

    def __init__(self, library):
        vars(self)["library"] = library

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "fingerprint.cu").write_text(cuda_driver.source())
    source = TESTS / "support" / "cuda_on_cpu.cpp"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{folder}"]
    subprocess.run([*build.find_compiler(), *flags, source, "-o", folder / "cuda.so"], check=True)
    return ctypes.CDLL(str(folder / "cuda.so"))


@pytest.fixture
def driver(library, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_RECORDER", "native")
    monkeypatch.setattr(cuda_scans, "is_tried", lambda device: True)
    monkeypatch.setattr(cuda_driver, "load_on", lambda _: cuda_driver.load(library, 0, b""))
    monkeypatch.setattr(private, "raw_cuda_stream", lambda index: STREAM)
    passed = Result(Status.PASSED)
    monkeypatch.setattr(proofs, "prove", lambda _, __, dtypes, ___: dict.fromkeys(dtypes, passed))
    driver = Driver(library)
    driver.scan_launches = driver.gather_launches = driver.is_capturing = driver.launch_error = 0
    yield driver
    assert driver.contexts == 0


def assert_as_on_the_host(shards):
    for shard, got in zip(shards, trials.fingerprints(CUDA, shards), strict=True):
        wrong = probes.disagreement(decode(got), decode(fingerprint_host(*shard)))
        assert not wrong, (wrong, shard[0].dtype, shard[0].shape, shard[0].stride(), shard[1:])


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_awkward_tensors(driver, dtype):
    trials.check(CUDA, CPU, dtype, large=300_000)
    assert driver.scan_launches


def test_random_layouts_and_bit_patterns(driver):
    random, shards = np.random.default_rng(0), []
    for _ in range(150):
        dtype = getattr(torch, random.choice(ELEMENTS))
        shape = random.choice([1, 2, 3, 5, 17, 64, 65], random.integers(1, 4)).tolist()
        raw = random.integers(
            0, 2 if dtype is torch.bool else 256, [*shape, dtype.itemsize], np.uint8
        )
        tensor = torch.from_numpy(raw).view(dtype)[..., 0].permute(*random.permutation(len(shape)))
        tensor = tensor[..., :: random.integers(1, 3)]
        whole = (tensor.shape[0] + 3, *tensor.shape[1:])
        is_shard = random.random() < 0.3
        shards.append((tensor, tensor[0].numel() * 2, whole) if is_shard else (tensor, 0, None))
    assert_as_on_the_host(shards)
    assert driver.scan_launches == 10  # sixteen tensors in each


def test_every_float16(driver):
    everything = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    assert_as_on_the_host([(part, 0, None) for part in (everything, *everything.split(1024))])


def test_scratch_memory_is_used_again(driver, monkeypatch):
    monkeypatch.setattr(cuda_scans.Kernel.records, "__defaults__", (4,))
    assert_as_on_the_host([(torch.randn(9000 + size), 0, None) for size in range(7)])
    assert driver.gather_launches == 4


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_a_recording_is_that_of_the_host(driver, tmp_path, monkeypatch, depth):
    for name in "device", "host":
        model = mlp()
        with trainprobe.record(model, tmp_path / name, depth=depth):
            train(model)
        monkeypatch.setattr(cuda_scans, "is_tried", lambda device: False)
    assert driver.scan_launches > 10
    assert ctypes.c_void_p.in_dll(driver.library, "last_stream").value == STREAM
    assert trainprobe.compare(tmp_path / "host", tmp_path / "device").status == "identical"


def test_one_launch_for_a_call_and_no_tensor_is_kept(driver, tmp_path):
    with trainprobe.record([], tmp_path):
        tensors = torch._foreach_add([torch.ones(5) for _ in range(12)], 1)
        before = driver.scan_launches, driver.gather_launches
        torch._foreach_mul_(tensors, 3)
        assert (driver.scan_launches, driver.gather_launches) == (before[0] + 1, before[1])
        storage = StorageWeakRef(tensors[0].untyped_storage())
        del tensors
        assert storage.expired()
    (step,) = steps_of(tmp_path)
    outputs = step.calls[find(step, "aten._foreach_mul_")[0]].outputs
    assert [decode(step.values[value].fingerprint).mean for value in outputs] == [6] * 12


def test_a_value_is_read_before_the_operator_overwrites_it(driver, tmp_path):
    x = torch.full((70,), 2.0)
    with trainprobe.record([], tmp_path):
        x.mul_(5)
    (step,) = steps_of(tmp_path)
    assert [decode(value.fingerprint).mean for value in step.values] == [2, 10]


def test_nothing_is_launched_into_a_graph(driver, tmp_path):
    with trainprobe.record([], tmp_path):
        x = torch.ones(3).exp()
        before, driver.is_capturing = driver.scan_launches, 1
        x.sin()
        assert driver.scan_launches == before
        driver.is_capturing = 0


def test_a_launch_that_fails_is_reported_and_the_training_goes_on(driver, tmp_path):
    model = mlp()
    with pytest.warns(TrainprobeWarning) as caught, trainprobe.record(model, tmp_path):
        train(model, 1)
        driver.launch_error = 719
        train(model, 2)
    texts = [str(each.message) for each in caught]
    assert len(texts) == 2 and "error 719" in texts[0] and "were lost" in texts[1]
    step = steps_of(tmp_path)[2]
    assert step.values[step.calls[find(step, "aten.tanh")[0]].outputs[0]].fingerprint


@pytest.mark.skipif(not NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0)])
def test_nvrtc_compiles_it(capability):
    code = cuda_driver.compiled(
        capability, cuda_driver.open_nvrtc(NVRTC[0].name, NVRTC[0].parents[3])
    )
    assert code.startswith(b"\x7fELF") and b".text.scan" in code and b".text.gather" in code
