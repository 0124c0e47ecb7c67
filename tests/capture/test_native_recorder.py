"""The native recorder against its twin, and against no recording at all."""

import gc
import os
import signal
import sys
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from bug_cases import score
from torch import nn
from torch.autograd import forward_ad
from twins import first_difference, recorder

import trainprobe
from support import toy
from support.jobs.twin_jobs import LAYOUTS
from support.paths import BENCHMARKS, JOBS
from support.processes import needs_compiler, needs_fsdp, python, torchrun
from support.runs import find, mlp, steps_of, train
from support.trainings import TRAININGS, outcome
from trainprobe.capture.disk import JobDisk
from trainprobe.capture.journal import Journal
from trainprobe.capture.torch.operators import OperatorRecorder
from trainprobe.capture.torch_base import private
from trainprobe.store.appending import AppendedFile
from trainprobe.store.writer import ProcessWriter

pytestmark = [
    needs_compiler,
    pytest.mark.filterwarnings(
        "ignore:.*(another thread|nested tensors|multi-threaded|gradient of)"
    ),
]


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("TRAINPROBE_RECORDER", "native")


def assert_twins_agree(folder, work, depth="operators"):
    """`work` records into the folder that it is given."""
    for name in "native", "python":
        with recorder(name, same_routes=depth != "modules"):
            work(folder / name)
    assert steps_of(folder / "native")
    assert not first_difference(folder / "native", folder / "python")


@pytest.mark.parametrize("same_routes", [False, True])
def test_it_is_the_default_and_routine_operators_need_no_python(tmp_path, monkeypatch, same_routes):
    begun, begin = [], OperatorRecorder.begin
    monkeypatch.setattr(OperatorRecorder, "begin", lambda *args: begun.append(1) or begin(*args))
    model = mlp()
    with recorder("native", same_routes):
        del os.environ["TRAINPROBE_RECORDER"]
        with trainprobe.record(model, tmp_path):
            train(model)
    assert len(find(steps_of(tmp_path)[1])) > 20 and not begun


@pytest.mark.heavy(but={"name": ["dropout, in-place ReLU, BatchNorm", "checkpoint", "own hooks"]})
@pytest.mark.parametrize("depth", ["operators", "modules", "structure"])
@pytest.mark.parametrize("name", [n for n in TRAININGS if n != "copies"])  # pickles hold addresses
def test_trainings(tmp_path, name, depth):
    if name == "user mode" and torch.__version__ < "2.13":
        pytest.skip("held to a mode's routes, the recorder would lie above the script's mode")
    with torch.jit.optimized_execution(False):  # or TorchScript runs otherwise the second time
        assert_twins_agree(
            tmp_path, lambda folder: outcome(folder, depth, **TRAININGS[name]), depth
        )


@pytest.mark.parametrize(
    "options",
    [
        {"modules": "blocks.1"},
        {"operators": "addmm,mm"},
        {"scope": ("blocks.0", "blocks.1")},
        {"scope": ("aten.addmm", "aten.native_layer_norm")},
        {"phases": "forward,optimizer"},
        {"phases": "backward", "depth": "modules"},
        {"values": "inputs"},
        {"values": "outputs"},
        {"tokens": 0, "steps": 1},
        {"tensors": "blocks.0,aten.mm,head.weight"},
        {"save_start": True},
        {"watch": 1},
        {"every": 2},
        pytest.param({"check": True}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_selections(tmp_path, options):
    assert_twins_agree(tmp_path, lambda folder: toy.train(folder, **options), options.get("depth"))


@pytest.mark.heavy
def test_bug_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, case in score.load_cases(BENCHMARKS / "bug_cases").items():

        def work(folder, case=case):
            model, step = case.build("suspect")
            with trainprobe.record(model, folder):
                step()

        if case.world_size == 1:
            assert_twins_agree(tmp_path / name, work)


@pytest.mark.heavy
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "mamba", "bart"])
def test_stock_models(tmp_path, kind, depth):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "decoder_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, decoder_layers=1, decoder_ffn_dim=32)

    def work(folder):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens, optimizer = torch.randint(3, 50, (2, 9)), torch.optim.AdamW(model.parameters())
        with trainprobe.record(model, folder, depth=depth):
            for _ in range(2):
                model(input_ids=tokens, labels=tokens).loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()

    assert_twins_agree(tmp_path, work, depth)
    work(tmp_path / "own routes")
    assert trainprobe.compare(tmp_path / "python", tmp_path / "own routes").status == "identical"


@pytest.mark.heavy
def test_operator_samples():
    pytest.importorskip("expecttest")
    names = "prod cumprod masked_fill linalg.svdvals linalg.eigvalsh linalg.matrix_rank"
    for chosen in ["--every", 12], names.split():
        assert "tried" in python(BENCHMARKS / "twins.py", "--samples", 2, *chosen).stdout


@pytest.mark.heavy
@needs_fsdp
def test_ranks(tmp_path):
    torchrun(2, tmp_path, JOBS / "twin_jobs.py", tmp_path)
    for name in "collectives", *LAYOUTS:
        assert not first_difference(tmp_path / "native" / name, tmp_path / "python" / name), name


class Nested(torch.autograd.Function):
    """Past a depth of 60, a pool's thread runs nested backward passes, as a GPU's runs all."""

    @staticmethod
    def forward(ctx, x, depth, action):
        ctx.depth, ctx.action = depth, action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.depth:
            nest(ctx.depth - 1, ctx.action)
        else:
            ctx.action()
        return None, None, None


def nest(depth, action):
    with torch.enable_grad():
        torch.autograd.backward(Nested.apply(torch.ones((), requires_grad=True), depth, action))


@pytest.mark.heavy(but={"name": ["reentrant checkpoint"], "depth": ["operators"]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("name", ["reentrant checkpoint", "checkpoint", "custom function"])
def test_backward_on_one_of_autograds_threads(tmp_path, monkeypatch, name, depth):
    threads = set()

    def backward(loss):
        nest(63, lambda: (threads.add(threading.get_ident()), torch.autograd.backward(loss)))

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    assert_twins_agree(tmp_path, lambda folder: outcome(folder, depth, **TRAININGS[name]), depth)
    assert threads and threading.get_ident() not in threads


def tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(nn.LayerNorm(16)(forward_ad.make_dual(x, x.cos()))).tangent


def gradient_of(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).abs().sum(), x)[0]


@pytest.mark.parametrize(
    "compute",
    [
        tangent,
        torch.linalg.svdvals,
        torch.linalg.eigvalsh,
        lambda x: torch.linalg.matrix_norm(x, "nuc"),
        gradient_of(lambda x: x.prod(-1)),
        gradient_of(lambda x: x.cumprod(0)),
        gradient_of(lambda x: x.masked_fill(x > 0, x[0, 0]).exp()),
        gradient_of(lambda x: torch.linalg.eig(x).eigenvalues),
        gradient_of(lambda x: torch.linalg.eigh(torch.complex(x, x.T)).eigenvalues),
    ],
)
@pytest.mark.parametrize("options", [{}, {"check": True}], ids=str)
def test_what_a_dispatch_mode_changes_keeps_its_bits(tmp_path, compute, options):
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    plain = compute(x.clone())
    with trainprobe.record([], tmp_path, **options):
        recorded = compute(x.clone())
    assert recorded.detach().numpy().tobytes() == plain.detach().numpy().tobytes()
    assert not steps_of(tmp_path)[0].notes


def test_singular_values_pass_against_a_run_of_the_twin(tmp_path):
    for name, factor in ("python", 1), ("native", 1), ("native", 2):
        model = mlp()
        with recorder(name), trainprobe.record(model, tmp_path / f"{name}{factor}"):
            x = torch.arange(16.0).view(4, 4).sin()
            model(x / torch.linalg.svdvals(x * factor)[0]).sum().backward()
    assert trainprobe.compare(tmp_path / "python1", tmp_path / "native1").passed
    assert trainprobe.compare(tmp_path / "native1", tmp_path / "python1").passed
    assert trainprobe.compare(tmp_path / "python1", tmp_path / "native2").status == "diverged"


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("name", "options"),
    [("native", {}), ("native", {"check": True}), ("native", {"tensors": True}), ("python", {})],
    ids=str,
)
def test_subclasses_can_be_made_of_fresh_results(tmp_path, name, options):
    with recorder(name), trainprobe.record([], tmp_path, **options):
        made = [
            nn.Parameter(torch.ones(3)),
            nn.Parameter(torch.ones(3, device="meta")),
            nn.Parameter(torch.eye(2).to_sparse()),
            nn.Parameter(torch.ones(5, dtype=torch.complex64)),
            torch.ones(7).as_subclass(Marked),
            Marked([1.0, 2.0]),
            Marked(4, 9),
        ]
    assert list(map(type, made)) == [nn.Parameter] * 4 + [Marked] * 3
    assert type(Marked([1.0])) is Marked and "__new__" not in vars(torch.Tensor)
    assert steps_of(tmp_path)


IMPORTS_THE_COMPILER = """
import sys, torch, trainprobe
with trainprobe.record([], sys.argv[1]):
    assert "torch._dynamo" not in sys.modules
    from torch._dynamo.polyfills.tensor import tensor_pynew
    class Marked(torch.Tensor): pass
    Marked([1.0])
assert tensor_pynew.__torch_dynamo_original__ is torch.Tensor.__new__
"""


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["native", "python"])
def test_the_compiler_can_be_imported_while_recording(tmp_path, name):
    variables = {"TRAINPROBE_RECORDER": name}
    python("-c", IMPORTS_THE_COMPILER, tmp_path, variables=variables, fresh=True)


def test_higher_order_operators_run(tmp_path):
    from torch._higher_order_ops.out_dtype import out_dtype

    x = torch.ones(2, 2, dtype=torch.int8)

    for name in "native", "python":
        with recorder(name), trainprobe.record([], tmp_path / name):
            assert out_dtype(torch.ops.aten.mm.default, torch.int32, x, x).sum() == 8
    assert not first_difference(tmp_path / "native", tmp_path / "python")


def test_symbolic_shapes_do_not_stop_it(tmp_path):
    model, x = mlp(), torch.ones(3, 4)
    with trainprobe.record(model, tmp_path):
        torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
        train(model)
    assert len(steps_of(tmp_path)) == 2


class PreemptedError(Exception):
    pass


@pytest.mark.filterwarnings("ignore:.*was interrupted")
@pytest.mark.parametrize("name", ["native", "python"])
@pytest.mark.parametrize(
    "place",
    [
        (Journal, "add_signature"),
        (Journal, "add_spec"),
        (ProcessWriter, "hold"),
        (JobDisk, "_measure"),
        (AppendedFile, "write"),
    ],
    ids=lambda place: place[1],
)
def test_a_signal_handlers_exception_reaches_the_script(tmp_path, monkeypatch, name, place):
    def handler(*_):
        signal.signal(signal.SIGUSR1, before)
        raise PreemptedError

    def signalled(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            monkeypatch.undo()
            signal.raise_signal(signal.SIGUSR1)
        return original(*args, **kwargs)

    model, original = mlp(), getattr(*place)
    before = signal.signal(signal.SIGUSR1, handler)
    with recorder(name), pytest.raises(PreemptedError), trainprobe.record(model, tmp_path):
        monkeypatch.setattr(*place, signalled)
        train(model)
    assert not trainprobe.find_nonfinite(tmp_path).passed


def test_errors_of_python_kernels_and_interrupts_pass_unchanged(tmp_path):
    @torch.library.custom_op("nativetest::raising", mutates_args=())
    def raising(x: torch.Tensor, interrupts: bool) -> torch.Tensor:
        raise errors[interrupts]

    errors = [LookupError("mine"), KeyboardInterrupt()]

    def work(folder):
        with trainprobe.record([], folder):
            for error in errors:
                with pytest.raises(type(error)) as caught:
                    raising(torch.ones(2), error is errors[1])
                assert caught.value is error

    assert_twins_agree(tmp_path, work)
    assert [note.text for note in steps_of(tmp_path / "native")[0].notes] == ["LookupError: mine"]


def test_nothing_outlives_a_recording(tmp_path):
    model = mlp()
    with trainprobe.record(model, tmp_path) as run:
        train(model)
        context = weakref.ref(run._session.recorder._context)
    gc.collect()
    assert context() is None and not private.operators_are_intercepted()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["native", "python"])
def test_a_destroyed_process_group_leaves_no_thread(tmp_path, monkeypatch, name):
    """At exit, one that freed a tensor would ask for Python, and abort the process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.optim.SGD([torch.zeros(1)]).step()  # the first imports a module that keeps the group
    threads = []
    for recording in nullcontext(), trainprobe.record([], tmp_path):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with recorder(name), recording:
            dist.all_reduce(torch.ones(3))
            dist.destroy_process_group()
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
            threads.append([each for each in names if "gloo_runloop" in each])
    assert threads[1] == threads[0]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["address", "thread"])
def test_under_the_sanitizers(kind):
    done = python(BENCHMARKS / "sanitize_recorder.py", kind, check=False)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert (done.returncode, done.stdout) == (0, f"{kind}: no report\n"), done.stderr[-5000:]
