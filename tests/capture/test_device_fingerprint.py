import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from support.fingerprint_cases import DTYPES, assert_agree, noise, value_cases, views
from support.processes import warm
from trainprobe.capture.device import fingerprint as device_fingerprint
from trainprobe.capture.device import fused_launch
from trainprobe.capture.device.fingerprint import DeviceFingerprints
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics.fingerprint import decode
from trainprobe.schema.errors import TrainprobeWarning

pytestmark = warm

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", *(pytest.param(n, marks=needs_cuda) for n in ("cuda", "fused"))])
def device(request, monkeypatch):
    if request.param != "fused":
        monkeypatch.setattr(fused_launch, "launcher_for", lambda device: None)
    yield "cpu" if request.param == "cpu" else "cuda"
    if request.param == "fused":
        assert fused_launch.launcher_for(torch.empty(0, device="cuda").device).failure is None


def add_without_waiting(pending, key, tensor, *placement):
    if not tensor.is_cuda:
        return pending.add(key, tensor, *placement)
    DeviceFingerprints().add(key, tensor, *placement)  # the kernel's first use checks it
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        pending.add(key, tensor, *placement)
        pending._scan_staged()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_like_host(tensors, *placement, exact_mean=False):
    pending = DeviceFingerprints()
    for key, tensor in enumerate(tensors):
        add_without_waiting(pending, key, tensor, *placement)
    assert len(pending) == len(tensors)
    results = pending.collect()
    assert [key for key, _ in results] == list(range(len(tensors)))
    assert len(pending) == 0
    assert pending.collect() == []
    for (_, raw), tensor in zip(results, tensors, strict=True):
        assert_agree(decode(raw), decode(fingerprint_host(tensor.cpu(), *placement)), exact_mean)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values(device, dtype):
    tensors = [tensor.to(device) for tensor in value_cases(dtype)]
    assert_like_host(tensors, exact_mean=dtype.itemsize == 8)


def test_views_and_complex(device):
    x = noise(2, 5, 12, 16).to(device)
    z = torch.complex(x, x.flip(0))
    assert_like_host([*views(x), z, z.conj(), z.conj().imag, z.mT, z.to(torch.complex128)])


def test_sparse(device):
    pending, dense = DeviceFingerprints(), noise(30, 40).relu()
    pending.add(0, dense.to(device).to_sparse())
    assert_agree(decode(pending.collect()[0][1]), decode(fingerprint_host(dense)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.complex64])
def test_shards_and_chunks(device, dtype, monkeypatch):
    monkeypatch.setattr(device_fingerprint, "CHUNK", 4096)
    monkeypatch.setattr(device_fingerprint, "STAGED", 3000)
    x = (noise(3, 21, 64) * 100).to(device, dtype)
    assert_like_host([x, x.mT, x[0], x[1], x[0, :9], x[1, :9], x[0, :7], x.flatten()[1:]])
    assert_like_host([x, x[..., :1], x[:1, :1]], 2**33 + 5, (2**30, 64, 128))
    assert_like_host([x], 64, (3, 21, 128))
    assert_like_host([x[:2]], 30, (3, 21, 99))
    assert_like_host([x[0, :2, :3]], 7, (5, 6))


def test_large(device):
    x = noise(2100, 2100).to(device)
    assert_like_host([x.T, torch.full_like(x, 0.1)[:1500]])


def test_takes_present_values_and_keeps_no_reference(device):
    x = noise(100).to(device).requires_grad_()
    want, pending = decode(fingerprint_host(x.cpu())), DeviceFingerprints()
    pending.add(7, x)
    x.data.zero_()
    storage = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None
    assert_agree(decode(pending.collect()[0][1]), want)


def test_global_settings_change_nothing(device):
    tensors = [noise(50, 70).to(device, dtype) for dtype in (torch.bfloat16, torch.int64)]

    def fingerprints():
        pending = DeviceFingerprints()
        for key, tensor in enumerate(tensors):
            pending.add(key, tensor)
        return pending.collect()

    want, state = fingerprints(), torch.get_rng_state()
    for context in (torch.autocast(device), torch.inference_mode(), torch.device("meta")):
        with context:
            assert fingerprints() == want
    torch.set_default_dtype(torch.float64)
    # The public switch imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        assert fingerprints() == want
    finally:
        torch.set_default_dtype(torch.float32)
        torch._C._set_deterministic_algorithms(False)
    assert torch.equal(state, torch.get_rng_state())


def test_added_in_inference_mode_and_collected_outside(device):
    pending = DeviceFingerprints()
    with torch.inference_mode():
        x = noise(100).to(device)
        pending.add(0, x)
    pending.add(1, x)
    first, second = pending.collect()
    assert first[1] == second[1]


def test_freed_storage_is_refused(device):
    x, pending = torch.ones(100, device=device), DeviceFingerprints()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        pending.add(0, x)
    assert len(pending) == 0


def test_nothing_runs_while_a_graph_is_captured(monkeypatch):
    capturing, pending = [], DeviceFingerprints()
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: capturing, raising=False)
    pending.add(0, noise(9))
    capturing.append(True)
    pending.add(1, noise(9))
    capturing.clear()
    assert [key for key, _ in pending.collect()] == [0]
    pending.add(2, noise(9))
    capturing.append(True)
    with pytest.warns(TrainprobeWarning, match="during graph capture"):
        assert pending.collect() == []


def test_wrapper_subclass_beside_plain_tensors():
    x, pending = noise(9, 31), DeviceFingerprints()
    pending.add(0, x)
    pending.add(1, TwoTensor(x, x.clone()))
    for _, raw in pending.collect():
        assert_agree(decode(raw), decode(fingerprint_host(x)))


ON_THE_STAND_IN = """
import torch
from support.fingerprint_cases import DTYPES, assert_agree, noise, random_bits, views
from support.stand_in_device import TRAFFIC, Dev
from trainprobe.capture.device import fingerprint as device_fingerprint
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics.fingerprint import decode

device_fingerprint.CHUNK = 2**15
pending = device_fingerprint.DeviceFingerprints()
tensors = [random_bits(dtype, 300) for dtype in DTYPES if dtype is not torch.float64]
tensors += [*views(noise(2, 3, 4, 8)), noise(300, 300).T]
for key, tensor in enumerate(tensors):
    pending.add(key, Dev(tensor))
assert TRAFFIC.host_copies == 0
for key, raw in pending.collect():
    assert_agree(decode(raw), decode(fingerprint_host(tensors[key])))
assert TRAFFIC.host_copies == 1, TRAFFIC
assert TRAFFIC.host_reads == TRAFFIC.uploads == TRAFFIC.float64_results == 0, TRAFFIC

TRAFFIC.reset()
for key in range(200):
    pending.add(key, Dev(noise(8, 16, seed=key)))
assert len({raw for _, raw in pending.collect()}) == 200
assert TRAFFIC.operators < 2 * 200, TRAFFIC

TRAFFIC.reset()
Dev(noise(3)).sum().item(), Dev(noise(3)).cpu()
assert TRAFFIC.host_reads == TRAFFIC.host_copies == 1, TRAFFIC
"""


@pytest.mark.stand_in
def test_stand_in_device_is_read_once():
    subprocess.run([sys.executable, "-c", ON_THE_STAND_IN], check=True)


@needs_cuda
def test_several_streams():
    hosts = [noise(size, seed=size) for size in (1000, 1000, 3_000_000, 1001)]
    sources, pending = [host.cuda() for host in hosts], DeviceFingerprints()
    torch.cuda.synchronize()
    for key, source in enumerate(sources):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            pending.add(key, source * 2)
    for key, raw in pending.collect():
        assert_agree(decode(raw), decode(fingerprint_host(hosts[key] * 2)))


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64])
def test_scratch_memory_is_bounded(dtype):
    x = torch.ones(2**13, 2**14 + 1, dtype=dtype, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, pending = torch.cuda.memory_allocated(), DeviceFingerprints()
    pending.add(0, x.T)
    assert decode(pending.collect()[0][1]).mean == 1
    assert torch.cuda.max_memory_allocated() - before < 300e6
