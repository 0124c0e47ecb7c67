"""The fused kernel in Triton's interpreter, which must be chosen before Triton is imported.

test_fused_fingerprint.py runs these in a process of their own. For a longer campaign:

    TRITON_INTERPRET=1 SEEDS=2000 pytest tests/capture/interpreted_kernel.py
"""

import os
import random
import warnings

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import trainprobe
from support.fingerprint_cases import DTYPES, assert_agree, noise
from support.random_tensors import random_shard
from trainprobe.capture.device import fused_kernel, fused_launch, fused_layout, selftest
from trainprobe.capture.device.fingerprint import DeviceFingerprints
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics.fingerprint import decode, is_plain
from trainprobe.schema.errors import TrainprobeWarning

CPU = torch.device("cpu")
# By default one seed for each of the first few, which between them run every line of the kernel.
FIRST = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn]
FIRST += [torch.int32, torch.uint64]
TYPES = FIRST + [dtype for dtype in DTYPES if dtype not in FIRST]
SEEDS = int(os.environ.get("SEEDS", len(FIRST)))


@pytest.fixture
def launches(monkeypatch):
    """The names of all launches, less those of the checks at first use."""
    names, launch = [], fused_launch.Launcher.launch

    def counted(self, name, *rest):
        names.extend([name] * (name == "gather" or name in self._variants))
        launch(self, name, *rest)

    monkeypatch.setattr(fused_launch.Launcher, "launch", counted)
    with warnings.catch_warnings():
        warnings.simplefilter("error", TrainprobeWarning)
        yield names
    assert fused_launch.launcher_for(CPU).failure is None


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(fused_launch, "_launchers", {})
    monkeypatch.setattr(fused_launch, "_CHECKED_PROGRAMS", 1)  # the interpreter is slow


def assert_like_host(*shards):
    pending = DeviceFingerprints()
    for key, shard in enumerate(shards):
        pending.add(key, *shard)
    for (_, raw), shard in zip(pending.collect(), shards, strict=True):
        wide = shard[0].dtype in (torch.float64, torch.int64, torch.uint64)
        assert_agree(decode(raw), decode(fingerprint_host(*shard)), wide)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_tensor_takes_one_launch(seed, launches):
    generator, dtype = np.random.default_rng(seed), TYPES[seed % len(TYPES)]
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert_like_host(random_shard(generator, dtype, 150 if seed < len(FIRST) else 3000))
    assert len([name for name in launches if name != "gather"]) == 1
    assert states[0] == random.getstate()
    assert states[1:] == (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_scratch_memory_is_reused_and_other_tensors_keep_their_order(launches, monkeypatch):
    fused_launch.launcher_for(CPU).variant("float32")
    launches.clear()
    monkeypatch.setattr(fused_launch, "SCRATCH", 2)
    x = noise(4, 6)
    six_dimensions = noise(*[3] * 6)[:2, :2, :2, :2, :2, :2]
    tensors = [x, six_dimensions, torch.complex(x, x).conj(), x[:0], x._neg_view(), x.to_sparse()]
    assert_like_host(*((tensor,) for tensor in tensors))
    assert launches == ["float32", "float32", "gather", "float32", "gather"]


def test_a_launch_runs_no_operator(launches):
    x, pending = noise(20, 7).T, DeviceFingerprints()
    pending.add(0, x)

    class Refusing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, *rest):
            raise AssertionError(func)

    with Refusing():
        pending.add(1, x)
    (_, first), (_, second) = pending.collect()
    assert first == second


def test_both_ways_to_encode_give_the_same_bytes(launches, monkeypatch):
    pending, read = DeviceFingerprints(), fused_layout.read
    for key, scale in enumerate([1, 1e-35, -0.0]):
        pending.add(key, noise(70).relu() * scale)

    def read_twice(*arguments):
        quick = read(*arguments)
        monkeypatch.setattr(fused_layout, "_as_plain", lambda *_: ([False] * 3, b""))
        assert read(*arguments) == quick
        return quick

    monkeypatch.setattr(fused_layout, "read", read_twice)
    assert [is_plain(raw) for _, raw in pending.collect()] == [True, False, True]


def test_addresses_past_32_bits(launches):
    memory = torch.empty(2**32 + 99, dtype=torch.uint8)  # only two of its pages are touched
    far = memory.as_strided((2, 70), (2**32 + 9, 1)).copy_(noise(2, 70).abs() * 50)
    assert_like_host((far, 2**40 + 3, None))
    assert "uint8" in launches


def test_freed_memory_is_never_read(launches):
    x = noise(100)
    x.untyped_storage().resize_(200)
    with pytest.raises(ValueError, match="storage"):
        DeviceFingerprints().add(0, x)
    assert launches == []


@triton.jit
def _forgets_to_fold(z):
    return z


@pytest.mark.parametrize(
    ("name", "planted", "wrong"),
    [
        ("_fold", _forgets_to_fold, "hash"),
        ("SQUARES", tl.constexpr(fused_layout.WIDTH - 1), "norm"),
    ],
)
def test_a_wrong_kernel_is_caught(name, planted, wrong, untried, monkeypatch):
    monkeypatch.setattr(fused_kernel, name, planted)
    records = fused_launch.Lane._records
    monkeypatch.setattr(fused_launch.Lane, "_records", lambda *args: records(*args).zero_())
    with pytest.warns(TrainprobeWarning, match=f"its {wrong} is wrong") as caught:
        assert_like_host((noise(70),), (noise(9).half(),))
    assert len(caught) == 1
    monkeypatch.setattr(selftest, "DTYPES", ("float32",))
    monkeypatch.setattr(selftest, "LARGE_BYTES", 4 * 4096)
    outcome = next(found for found in selftest.examine(CPU, False) if found.name == "triton")
    assert len(outcome.wrong) == 1 and outcome.checked == 0


def test_a_launch_that_fails_later_loses_nothing(monkeypatch):
    launcher, pending = fused_launch.launcher_for(CPU), DeviceFingerprints()
    monkeypatch.setattr(launcher, "failure", None)
    pending.add(0, noise(70))
    monkeypatch.setattr(fused_kernel, "scan", None)
    with pytest.warns(TrainprobeWarning, match="TypeError"):
        pending.add(1, noise(71))
    for key, raw in pending.collect():
        assert_agree(decode(raw), decode(fingerprint_host(noise(70 + key))))
    assert key == 1


def test_a_lack_of_memory_passes_and_loses_no_earlier_tensor(launches, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    pending = DeviceFingerprints()
    pending.add(0, noise(70))
    with monkeypatch.context() as short, pytest.raises(torch.OutOfMemoryError):
        short.setattr(fused_launch.Lane, "has_room", lambda *_: False)
        short.setattr(fused_launch.Lane, "_records", refuse)
        pending.add(1, noise(71))
    pending.add(2, noise(72))
    assert [key for key, _ in pending.collect()] == [0, 2]
    assert fused_launch.launcher_for(CPU).failure is None


def test_a_whole_recording(tmp_path, launches, monkeypatch):
    def train(name):
        torch.manual_seed(0)
        model = torch.nn.Linear(9, 8, bias=False)
        with trainprobe.record(model, tmp_path / name):
            model(noise(10, 9)).sum().backward()
        return model.weight.grad.tolist()

    want = train("host")
    assert launches == []
    with monkeypatch.context() as patch:
        patch.setenv("TRAINPROBE_RECORDER", "python")
        patch.setattr(torch.Tensor, "is_cpu", property(lambda self: False))
        assert train("fused") == want
    assert launches.count("float32") >= 5
    assert trainprobe.compare(tmp_path / "host", tmp_path / "fused").status == "identical"
