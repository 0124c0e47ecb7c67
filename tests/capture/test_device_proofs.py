"""No path on a device runs in a training before it has proved right in a child process."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.fingerprint_cases import DTYPES, assert_agree, noise, views
from support.processes import python, warm
from trainprobe.capture.device import cache as device_cache
from trainprobe.capture.device import fingerprint as device_fingerprint
from trainprobe.capture.device import proofs as device_proofs
from trainprobe.capture.device import scan as device_scan
from trainprobe.capture.device import selftest
from trainprobe.capture.device import trials as device_trials
from trainprobe.capture.device.child import Result, Status
from trainprobe.capture.device.fingerprint import OPERATORS, TRITON, DeviceFingerprints
from trainprobe.capture.device.identity import backend_of, identity
from trainprobe.capture.device.proofs import Proofs, prove, proven_fingerprints
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics.fingerprint import decode
from trainprobe.schema.errors import TrainprobeWarning

pytestmark = warm

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)
PASSED = Result(Status.PASSED)

FAULTY_DEVICES = """
import json, os, signal, sys, time, warnings, torch, trainprobe
from support.runs import mlp
from support.stand_in_device import DEV, KERNELS, TRAFFIC
from trainprobe.capture.device import child as device_child
from trainprobe.capture.device import proofs as device_proofs

aten, folder, job = torch.ops.aten, sys.argv[1], os.getpid()
device_proofs._COMMON_DTYPES = ("float32", "int64")
signal.signal(signal.SIGTERM, lambda *_: open(f"{folder}/handled", "w").close())

def shift_without_broadcasting(a, b):
    assert torch.broadcast_shapes(a.shape, b.shape) == a.shape
    return a >> b

def saturating(a, b):
    if a.dtype is torch.int64 and isinstance(b, int):
        return (a.double() * b).clamp(-(2.0**63), 2.0**63 - 1024).long()
    return a * b

def refuse(*_):
    raise RuntimeError("not implemented")

def wrong_when_long(x, dims, *rest):
    return aten.amax(x[:, :999] if x.dim() == 3 else x, dims, *rest)

def crash_on_integers(x):
    return x.abs() if x.is_floating_point() else os.abort()

def gather_but_in_the_job(error):
    def gather(*args):
        if os.getpid() == job:
            raise error
        return aten.gather(*args)
    return gather

FAULTS = {
    "ascend": (aten.__rshift__.Tensor, shift_without_broadcasting),
    "saturates": (aten.mul.Tensor, saturating),
    "wrong when long": (aten.amax.default, wrong_when_long),
    "raises": (aten.cumsum.default, refuse),
    "crashes": (aten.gather.default, lambda *_: signal.raise_signal(signal.SIGSEGV)),
    "exits": (aten.gather.default, lambda *_: os._exit(0)),
    "is terminated": (aten.gather.default, lambda *_: signal.raise_signal(signal.SIGTERM)),
    "crashes on integers": (aten.abs.default, crash_on_integers),
    "exclusive": (None, None),
    "full": (aten.gather.default, gather_but_in_the_job(torch.OutOfMemoryError())),
    "raises later": (aten.gather.default, gather_but_in_the_job(RuntimeError("not implemented"))),
    "hangs": (aten.gather.default, lambda *_: time.sleep(600)),
}

def train(device, start):
    model, x = mlp()[0].to(device), torch.arange(12).view(3, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    TRAFFIC.reset()
    with warnings.catch_warnings(record=True) as caught, start(model, optimizer):
        warnings.simplefilter("always")
        model(x.float()).sum().backward()
        optimizer.step()
    return [str(warning.message) for warning in caught]

train("cpu", lambda model, _: trainprobe.record(model, f"{folder}/cpu"))
train("cpu", lambda *both: trainprobe.monitor(*both, f"{folder}/monitor cpu"))
KERNELS.update([FAULTS["crashes"]])
report = {"monitor": train(DEV, lambda *both: trainprobe.monitor(*both, f"{folder}/monitor"))}
for name, (operator, kernel) in FAULTS.items():
    KERNELS.clear()
    KERNELS[operator] = kernel
    torch.npu.set_device = refuse if name == "exclusive" else int
    if name == "hangs":
        device_child.FORKED_TRIAL_SECONDS = 0.5
    said = train(DEV, lambda model, _: trainprobe.record(model, f"{folder}/{name}"))
    status = trainprobe.compare(f"{folder}/cpu", f"{folder}/{name}").status
    report[name] = {"warnings": said, "status": status, "host_copies": TRAFFIC.host_copies}
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    done = python("-c", FAULTY_DEVICES, folder, variables={"XDG_CACHE_HOME": str(folder / "cache")})
    assert done.stderr == ""
    return folder, json.loads(done.stdout)


@pytest.mark.stand_in
def test_ascends_shift_needs_no_fallback(faulty):
    assert faulty[1]["ascend"] == {"warnings": [], "status": "identical", "host_copies": 1}


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("saturates", "on npu (its hash is wrong for extreme values of float32)"),
        ("wrong when long", "is wrong for a large tensor"),
        ("raises", "RuntimeError: not implemented"),
        ("raises later", "RuntimeError: not implemented"),
        ("crashes", "the process crashed with SIGSEGV"),
        ("crashes on integers", "on npu for int64 (the process crashed with SIGABRT)"),
        ("exits", "the process crashed with exit code 0"),
        ("is terminated", "the process was ended with SIGTERM"),
        ("exclusive", "could not be tried on npu in a child process"),
        ("hangs", "hung"),
    ],
)
def test_a_faulty_device_gives_one_warning_and_the_right_run(faulty, fault, cause):
    result = faulty[1][fault]
    (warning,) = result["warnings"]
    assert cause in warning and "copied to the host" in warning
    assert result["status"] == "identical"


@pytest.mark.stand_in
def test_a_full_device_loses_no_fingerprint(faulty):
    assert (faulty[1]["full"]["warnings"], faulty[1]["full"]["status"]) == ([], "identical")


@pytest.mark.stand_in
def test_the_monitor_has_the_same_proof(faulty):
    from support.long_runs import Stored

    folder, report = faulty
    (warning,) = report["monitor"]
    assert "crashed with SIGSEGV" in warning
    host, device = Stored(folder / "monitor cpu"), Stored(folder / "monitor")
    assert host.keys == device.keys
    assert host.block.rows["norm"].tolist() == device.block.rows["norm"].tolist()


@pytest.mark.stand_in
def test_a_fork_runs_no_handler_of_the_script_and_stores_nothing(faulty):
    assert not (faulty[0] / "handled").exists()
    assert not (faulty[0] / "cache").exists()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "trainprobe"


class Children(list):
    """Stands for the child processes. Each item is the dtypes that one was asked for."""

    result = PASSED

    def __call__(self, request):
        self.append(request.dtypes)
        time.sleep(0.02)
        return dict.fromkeys(request.dtypes[: None if self.result is PASSED else 1], self.result)


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setattr(device_proofs, "run_trials", started := Children())
    return started


def new_job(path=TRITON):
    return prove(path, CARD, ["float32"], time.time())["float32"]


@pytest.mark.parametrize(
    ("status", "trials"),
    [
        (Status.PASSED, 1),
        (Status.WRONG, 1),
        (Status.RAISED, 1),
        (Status.CRASHED, 1),
        (Status.HUNG, 2),
        (Status.INTERRUPTED, 3),
        (Status.UNOPENED, 3),
    ],
)
def test_later_jobs_repeat_only_what_may_have_been_temporary(children, status, trials):
    children.result = Result(status)
    assert [new_job().status for _ in range(3)] == [status] * 3
    assert len(children) == trials


def test_a_failure_is_tried_again_on_the_next_day(children, monkeypatch):
    children.result = Result(Status.CRASHED)
    new_job()
    children.result = PASSED
    monkeypatch.setattr(device_cache, "FAILURE_SECONDS", 0.0)
    assert [new_job(), new_job()] == [PASSED, PASSED]
    assert len(children) == 2


@pytest.mark.parametrize("status", [Status.PASSED, Status.UNOPENED, Status.HUNG])
def test_one_rank_tries_for_all(children, status):
    children.result, start = Result(status), time.time()

    def rank(index):
        return prove(TRITON, torch.device("cuda", index), ["float32"], start)["float32"].status

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(rank, range(4))) == [status] * 4
    assert len(children) == 1


def test_without_a_writable_home_results_go_to_the_temporary_folder(children, cache, monkeypatch):
    cache.parent.touch()  # permissions would not stop root
    monkeypatch.setattr(tempfile, "tempdir", str(cache.parents[1]))
    assert [new_job(), new_job()] == [PASSED, PASSED]
    assert len(children) == 1
    monkeypatch.setattr(tempfile, "tempdir", str(cache.parent))
    assert [new_job(), new_job()] == [PASSED, PASSED]
    assert len(children) == 3


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"float32": 1}', b"\xff{", b'{"float32": {"res'])
def test_a_damaged_result_is_replaced(children, cache, damage):
    new_job()
    (file,) = cache.glob("*.json")
    file.write_bytes(damage)
    assert [new_job(), new_job()] == [PASSED, PASSED]
    assert len(children) == 2


def test_a_result_holds_for_one_installation_and_model(monkeypatch):
    def digest(path=TRITON):
        return identity(CARD, path, backend_of(CARD, path))

    seen = [digest(), digest(OPERATORS)]
    for name in "RANK", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, "3")
        assert digest() == seen[0]
    for name in "ASCEND_HOME_PATH", "TRITON_PTXAS_PATH", "LD_LIBRARY_PATH":
        monkeypatch.setenv(name, "/another")
        seen.append(digest())
    monkeypatch.setattr(torch, "__version__", "9.9")
    seen.append(digest())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "another card")
    seen.append(digest())
    assert len(set(seen)) == len(seen)


def test_common_dtypes_share_a_child_and_a_rare_one_has_its_own(children):
    proofs = Proofs()
    for dtype in torch.bfloat16, torch.int64, torch.float32, torch.float64, torch.float64:
        assert proofs.allows(TRITON, CARD, dtype)
    assert children == [device_proofs._COMMON_DTYPES, ("float64",)]


def test_a_device_that_no_child_can_open_is_tried_once(children):
    children.result, proofs = Result(Status.UNOPENED, "it is busy"), Proofs()
    with pytest.warns(TrainprobeWarning, match="it is busy") as caught:
        for path in TRITON, OPERATORS:
            assert not any(proofs.allows(path, CARD, dtype) for dtype in DTYPES)
    assert len(caught) == len(children) == 1


def test_a_childs_pass_is_checked_again_in_this_process(children, monkeypatch):
    shard_of = device_trials.shard_of
    monkeypatch.setattr(device_trials, "shard_of", lambda case, _: shard_of(case, CPU))
    assert Proofs().allows(OPERATORS, CARD, torch.float32)
    monkeypatch.setattr(device_scan, "NAN_WORD", 1)
    with pytest.warns(TrainprobeWarning, match="its hash is wrong"):
        assert not Proofs().allows(OPERATORS, CARD, torch.float32)
    assert len(children) == 1


@pytest.fixture
def triton_that(tmp_path, monkeypatch):
    def install(text):
        (tmp_path / "triton.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(device_proofs.fused_launch, "_launchers", {})

    return install


def test_a_triton_that_crashes_is_never_imported_here(triton_that, tmp_path):
    imports = tmp_path / "imports"
    triton_that(
        f"import os\nprint('once', file=open({str(imports)!r}, 'a'), flush=True)\nos.abort()"
    )
    for _ in range(2):
        pending, x = proven_fingerprints(), noise(70)
        with pytest.warns(TrainprobeWarning, match="Triton kernel is not used.*SIGABRT"):
            pending.add(0, x)
        assert_agree(decode(pending.collect()[0][1]), decode(fingerprint_host(x)))
    assert imports.read_text() == "once\n"
    assert "triton" not in sys.modules


@pytest.mark.heavy
def test_selftest_survives_a_crash_and_reports_it(triton_that, monkeypatch):
    triton_that("import os\nos.abort()")
    monkeypatch.setattr(selftest, "LARGE_BYTES", 1 << 16)
    outcomes = {outcome.name: outcome for outcome in selftest.examine(CPU, True)}
    assert outcomes[TRITON].wrong == ["the process crashed with SIGABRT"]
    assert outcomes[OPERATORS].checked and not outcomes[OPERATORS].wrong


@pytest.mark.heavy
def test_a_new_process_passes_the_operators_and_knows_what_it_lacks():
    def tried(device):
        return prove(OPERATORS, device, ["float32", "uint64"], None)

    assert tried(CPU) == {"float32": PASSED, "uint64": PASSED}
    assert tried(torch.device("cuda", 99))["float32"].status is Status.UNOPENED
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("nan_to_num", lambda *_: os.abort(), "CPU")
        cause = "the script has its own kernel for nan_to_num"
        assert tried(CPU) == {"float32": Result(Status.UNOPENED, cause)}


class Refusing:
    def allows(self, path, device, dtype):
        return False


def test_the_host_takes_any_tensor_in_pieces(monkeypatch):
    monkeypatch.setattr(device_fingerprint, "STAGED", 100)
    monkeypatch.setattr(device_scan, "scan", None)
    x = noise(2, 5, 12, 16)
    z = torch.complex(x, x.flip(0))
    shards = [(each, 0, None) for each in (*views(x), z, z.conj(), z.conj().imag, x.long())]
    shards += [(x, 16, (4, 5, 12, 40)), (x[0], 77, (9999,))]
    pending = DeviceFingerprints(guard=Refusing())
    for key, shard in enumerate(shards):
        pending.add(key, *shard)
    for (_, raw), shard in zip(pending.collect(), shards, strict=True):
        assert_agree(decode(raw), decode(fingerprint_host(*shard)))


def test_a_tensor_without_memory_is_not_the_devices_fault(recwarn):
    x, pending = torch.ones(100), proven_fingerprints()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        pending.add(0, x)
    assert not recwarn


def test_the_trials_run_exactly_the_listed_operators_and_no_shift_broadcasts():
    seen = set()

    class Listing(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result, name = operator(*args, **(kwargs or {})), operator._opname
            assert "shift" not in name or result.shape == args[0].shape
            seen.update(() if operator.is_view else [name])
            return result

    for dtype in "float32", "float64", "bfloat16", "int64", "uint64":
        shards = [device_trials.shard_of(case, CPU) for case in device_trials.cases(dtype)]
        with Listing():
            device_trials.fingerprints(OPERATORS, shards)
    assert seen | {"clone", "copy_"} == device_scan.OPERATORS  # others are built on these two
