"""Each C kernel against the NumPy twin, through the tensors that the recorder meets."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from support.fingerprint_cases import DTYPES, assert_agree, noise, random_bits, value_cases, views
from support.paths import BENCHMARKS
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics import scan
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def restore_settings():
    kernel, threads = scan.KERNEL, torch.get_num_threads()
    yield
    scan.use_kernel(kernel)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)


def assert_kernels_agree(tensor, *placement, like=None):
    scan.use_kernel("plain")
    like = tensor.contiguous() if like is None else like
    want = decode(fingerprint_host(like, *placement))
    for kernel in scan.KERNELS:
        scan.use_kernel(kernel)
        got = decode(fingerprint_host(tensor, *placement))
        assert_agree(got, want, exact_mean=tensor.dtype in (torch.float64, torch.int64))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values(dtype):
    for tensor in value_cases(dtype):
        assert_kernels_agree(tensor)
        assert_kernels_agree(tensor, 2**35 + 17)


@pytest.mark.parametrize("dtype", [*DTYPES[:5], torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("shape", [(2, 32, 8, 8), (3, 7, 19, 35), (2, 300, 2, 20)])
def test_strides(dtype, shape):
    for view in views((noise(*shape) * 9).to(dtype)):
        assert_kernels_agree(view)


@pytest.mark.parametrize("dtype", [*DTYPES[:3], torch.bool], ids=str)
def test_whole_rows_in_the_order_of_memory(dtype):
    x = noise(2, 35, 3, 64) * 9
    x[1, 20:, :, 50:] = -1e9
    x[0, 9, 1, 3] = torch.nan
    x = x.to(dtype)
    heads, matrix = x.transpose(1, 2), x.reshape(192, 70)
    for view in (heads, heads[:, 1:], matrix.T, matrix[:64, 3:].T, x[0, 0, 0].expand(40, 64)):
        assert_kernels_agree(view)
        whole = (*view.shape[:-1], 2**30)
        assert_kernels_agree(view, 2**29, whole)


@pytest.mark.parametrize(
    ("shape", "strides", "start"),
    [((2, 2), (9, -9), 0), ((2,), (-1,), 0), ((2**32, 2**32), (0, 0), 0), ((1,), (1,), -(2**63))],
)
def test_reach_past_the_storage_is_refused(shape, strides, start):
    kernel, memory = pytest.importorskip("trainprobe.numerics._kernel"), np.zeros(6, np.float32)
    with pytest.raises(ValueError, match=r"storage|overflows"):
        kernel.scan(memory.ctypes.data, 0, shape, strides, start, memory.nbytes, int, None)


@pytest.mark.heavy
def test_under_the_sanitizers():
    script = BENCHMARKS / "sanitize_kernel.py"
    if scan.KERNELS == ("plain",):
        pytest.skip("needs a C compiler")
    command = [sys.executable, script, "--seeds", "100", "--kernel", scan.KERNELS[0]]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "100 arrays agree" in done.stdout


def test_random_boxes_of_random_layouts():
    rng = np.random.default_rng(0)
    for trial in range(120):
        shape = rng.choice([1, 2, 5, 8, 17, 33], rng.integers(1, 4)).tolist()
        strides = rng.choice([0, 1, 1, 2, 8, 33, 64, 700], len(shape)).tolist()
        tensor = random_bits(DTYPES[trial % len(DTYPES)], 70_000).as_strided(shape, strides, 3)
        margins = rng.choice([0, 0, 3, 64], len(shape))
        whole = tuple((shape + margins).tolist())
        assert_kernels_agree(tensor, int(np.ravel_multi_index(margins // 2, whole)), whole)


def test_large_tensors_whatever_the_threads():
    x = noise(1100, 1500)
    x[700:, 1400:] = -1e9
    wide = x.double() * torch.logspace(-200, 200, 1100, dtype=torch.float64)[:, None]
    for tensor in (x.T, x.bfloat16()[:, 1:], wide, x.reshape(11, 100, 1500).mT):
        assert_kernels_agree(tensor)
        scan.use_kernel(scan.KERNELS[0])
        results = set()
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.add(fingerprint_host(tensor))
        assert len(results) == 1


@pytest.mark.parametrize("kernel", scan.KERNELS[:-1])
def test_flush_to_zero_is_ignored_and_kept(kernel):
    scan.use_kernel(kernel)
    tiny = noise(1000) * 1e-40
    tensors = [tiny, tiny.double(), tiny.repeat(1100), (noise(99) * 1e-6).half()]
    want = [fingerprint_host(tensor) for tensor in tensors]
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor does not flush subnormals")
    assert [fingerprint_host(tensor) for tensor in tensors] == want
    assert not (tiny * 1.5).view(torch.int32).bitwise_and(2**31 - 1).any()


def test_odd_arrays():
    x = noise(40, 70).numpy()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    field = np.zeros(x.shape, "u1,f4")["f1"]
    field[:] = x
    for array in (x[::-1, ::-2], x[::-1].T, unaligned, field, x.astype(">f4"), x.astype("g")):
        want = decode(fingerprint_array(np.array(array, np.float32, order="C")))
        assert_agree(decode(fingerprint_array(array)), want)


def test_lazy_and_unusual_types():
    x = noise(6, 50)
    z = torch.complex(x, x.flip(0))
    assert_kernels_agree(z.conj().T, like=torch.stack([x.T, -x.flip(0).T], -1))
    assert_kernels_agree(z.conj().imag, like=-x.flip(0))
    assert_kernels_agree(z.to(torch.complex32), like=torch.view_as_real(z).half())
    assert_kernels_agree(torch.nn.Parameter(x), like=x)
    quantized = torch.quantize_per_tensor(x, 0.1, 3, torch.qint8)
    assert_kernels_agree(quantized, like=quantized.dequantize())
    if torch.backends.mkldnn.is_available():
        assert_kernels_agree(x.to_mkldnn(), like=x)
    raw = random_bits(torch.uint8, 600)
    for name in ("bits8", "uint4", "int3", "float4_e2m1fn_x2"):
        if hasattr(torch, name):
            assert_kernels_agree(raw.view(getattr(torch, name)), like=raw)
    assert_kernels_agree(raw.view(torch.bits16), like=raw.view(torch.uint16))
    for name in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"):
        if hasattr(torch, name):
            small = raw.view(getattr(torch, name))
            assert_kernels_agree(small, like=small.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
def test_sparse_is_like_dense(dtype):
    dense = (noise(12, 20) * 9).relu().to(dtype)
    forms = [dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), dense.to_sparse_csc()]
    forms += [dense.to_sparse_bsr((3, 4)), dense.to_sparse_bsc((3, 4))]
    for sparse in forms:
        assert_kernels_agree(sparse, like=dense)
        assert_kernels_agree(sparse, 5, (12, 30), like=dense)
    assert_kernels_agree((dense * 0).to_sparse(), like=dense * 0)
    assert_kernels_agree(dense[0, 0].to_sparse(), like=dense[0, 0])


def test_huge_sparse_with_repeated_entries():
    sparse = torch.sparse_coo_tensor([[5, 5], [7, 7]], [1.0, 2.0], (2**20, 2**20))
    got = decode(fingerprint_host(sparse))
    assert (got.minimum, got.maximum, got.zeros, got.mean) == (0, 3, 2**40 - 1, 3 / 2**40)
    assert got.hash == decode(fingerprint_host(torch.tensor([3.0]), 5 * 2**20 + 7)).hash


@pytest.mark.parametrize("kernel", [scan.KERNELS[0], "plain"])
def test_missing_memory_is_refused(kernel):
    scan.use_kernel(kernel)
    for dtype in (torch.float32, torch.complex64):
        for remaining in (0, 100 * dtype.itemsize - 1):
            x = torch.ones(10, 10, dtype=dtype)
            tensors = [x, x[5:], x.T, x[9, 9]]
            fingerprint_host(x)
            x.untyped_storage().resize_(remaining)
            for tensor in tensors:
                with pytest.raises(ValueError, match=r"storage|memory"):
                    fingerprint_host(tensor)
    zero = torch._efficientzerotensor(9)
    for tensor in (zero, zero[3:], torch.ones(3, device="meta")):
        with pytest.raises(ValueError):
            fingerprint_host(tensor)


@pytest.mark.parametrize("setup", ["os.environ['TRAINPROBE_KERNEL'] = 'plain'", "hide_kernel()"])
def test_the_twin_takes_over(setup):
    script = f"""
import os, sys
def hide_kernel():
    os.environ.pop("TRAINPROBE_KERNEL", None)
    sys.modules["trainprobe.numerics._kernel"] = None
{setup}
from trainprobe.numerics import scan
print(scan.KERNEL, scan.fingerprint_array([1.5]).hex())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["plain", fingerprint_array(np.array([1.5])).hex()]
