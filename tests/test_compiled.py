import pickle
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support import toy
from trainprobe.cli.main import main
from trainprobe.store.reader import open_run

pytestmark = pytest.mark.filterwarnings(
    "error::trainprobe.TrainprobeWarning", "error:.*when there are global hooks"
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def regional(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def wrapped_blocks(model, backend):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend)
    return model


def only_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


class Counting:
    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, _):
        self.graphs.append([str(node.target) for node in graph.graph.nodes])

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


class Breaking(toy.Block):
    def forward(self, x):
        y = self.up(self.norm(x))
        torch._dynamo.graph_break()
        return x + self.down(F.gelu(y))


def train(way, backend, record, compiled_update=False):
    """One step before the recording, three inside it, and one after it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = toy.Toy(1)
    model.blocks.append(Breaking())
    model = way(model, backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    update = torch.compile(optimizer.step, backend=backend) if compiled_update else optimizer.step
    for steps, context in ((1, nullcontext()), (3, record(model)), (1, nullcontext())):
        with context:
            for _ in range(steps):
                model(torch.randn(4, 8)).square().mean().backward()
                update()
                optimizer.zero_grad()
    return list(model.parameters())


@pytest.mark.heavy(but={"way": [regional]})
@pytest.mark.parametrize("way", [whole, in_place, regional])
def test_recording_changes_nothing_that_is_compiled(tmp_path, way):
    plain, recorded = Counting(), Counting()
    expected = train(way, plain, nullcontext, way is whole)
    found = train(way, recorded, lambda m: trainprobe.record(m, tmp_path, steps=1), way is whole)
    assert (recorded.graphs, recorded.runs) == (plain.graphs, plain.runs)
    assert len(plain.graphs) > 1
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert open_run(tmp_path).processes[0].step_numbers == [1]


@pytest.mark.heavy(but={"way": [in_place, wrapped_blocks]})
@pytest.mark.parametrize(
    ("way", "precision", "options"),
    [
        (whole, "fp32", {}),
        (whole, "amp-bf16", {"inside_compiled": True}),
        (in_place, "bf16", {"depth": "modules"}),
        (regional, "bf16", {}),
        (wrapped_blocks, "fp32", {"inside_compiled": True}),
        (only_forward, "fp32", {}),
    ],
)
def test_eager_against_compiled_raises_no_alarm(tmp_path, way, precision, options):
    suspect = {"change": lambda model: way(model, "aot_eager")}
    toy.assert_healthy(toy.compare(tmp_path, suspect, precision=precision, **options))
    toy.assert_healthy(trainprobe.compare(tmp_path / "suspect", tmp_path / "reference"))


def test_every_report_says_what_was_not_seen(tmp_path, capsys):
    run = str(toy.train(tmp_path, lambda model: regional(model, "eager")))
    assert [note.topic for note in open_run(run).processes[0].notes] == ["compiled"]
    for command in (["compare", run, run], ["nan", run], ["show", run]):
        assert main(command) == 0
        assert "blocks.0, blocks.1, blocks.2 ran under torch.compile" in capsys.readouterr().out


class Faulty(nn.Linear):
    forward_factor = backward_factor = 1.0

    def forward(self, x):
        y = super().forward(x)
        return (y * self.forward_factor).detach() + (y - y.detach()) * self.backward_factor


def planted(way, **factors):
    def change(model):
        model.blocks[1].up.__class__ = Faulty
        vars(model.blocks[1].up).update({f"{name}_factor": x for name, x in factors.items()})
        return way(model, "eager")

    return change


@pytest.mark.heavy(but={"way": [whole, regional]})
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("way", "inside", "module"),
    [
        (whole, False, ""),
        (wrapped_blocks, False, "blocks.1"),
        (in_place, True, "blocks.1.up"),
        (regional, True, "blocks.1.up"),
    ],
)
def test_fault_is_placed(tmp_path, way, inside, module, phase):
    suspect = {"change": planted(way, **{phase: 1.2}), "inside_compiled": inside}
    verdict = toy.compare(tmp_path, suspect, steps=1)
    toy.assert_blames(verdict, module, phase)
    assert not verdict.further, str(verdict)
    assert ("--inside-compiled" in verdict.culprit.advice) != inside
    assert ("may have changed what is fused" in str(verdict)) == inside
    reverse = trainprobe.compare(tmp_path / "suspect", tmp_path / "reference")
    toy.assert_blames(reverse, module, phase)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return ctx.factor * gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid())), None


class Activation(nn.Module):
    factor = 1.0

    def forward(self, x):
        return Swish.apply(x, self.factor)


class Gated(nn.Module):
    """Its own code has a backward too, and two of its modules read one tensor."""

    factor = 1.0

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act = nn.Linear(16, 16), nn.Linear(16, 16), Activation()

    def forward(self, x):
        return x + self.act(self.gate(x)) * Swish.apply(self.up(x), self.factor)


def record_gated(folder, backend=None, wrong=None, factor=2.0, dtype=torch.float32):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), Gated(), Gated(), nn.Linear(16, 4)).to(dtype)
    if wrong:
        model.get_submodule(wrong).factor = factor
    if backend:
        model.compile(backend=backend)
    with trainprobe.record(model, folder, inside_compiled=bool(backend)):
        model(torch.randn(8, 16).to(dtype)).float().square().mean().backward()
    return folder


@pytest.mark.heavy(but={"backend": ["aot_eager"], "wrong": ["2.act"], "dtype": [torch.float32]})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wrong", ["2.act", "1"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_wrong_backward_without_weights_is_placed(tmp_path, backend, wrong, dtype):
    eager = record_gated(tmp_path / "eager", dtype=dtype)
    compiled = record_gated(tmp_path / "compiled", backend, wrong, dtype=dtype)
    for runs in (eager, compiled), (compiled, eager):
        verdict = trainprobe.compare(*runs)
        toy.assert_blames(verdict, wrong, "backward")
        assert "--" not in verdict.culprit.advice


@pytest.mark.heavy
def test_gradients_inside_compiled_code_in_both_runs(tmp_path):
    reference = record_gated(tmp_path / "reference", "aot_eager")
    healthy = record_gated(tmp_path / "healthy", "aot_eager", dtype=torch.bfloat16)
    toy.assert_healthy(trainprobe.compare(reference, healthy))
    wrong = record_gated(tmp_path / "wrong", "aot_eager", "2.act", torch.nan)
    toy.assert_blames(trainprobe.compare(reference, wrong), "2.act", "backward")
    toy.assert_blames(trainprobe.find_nonfinite(wrong), "2.act", "backward")


def test_nan_is_placed_on_the_compiled_unit(tmp_path):
    toy.train(tmp_path, planted(regional, forward=torch.nan), steps=1)
    toy.assert_blames(trainprobe.find_nonfinite(tmp_path), "blocks.1", "forward")


def test_taps_share_one_graph_and_leave_the_model_as_it_was(tmp_path):
    backend, models = Counting(), []

    def change(model):
        models.append(model)
        return regional(model, backend)

    toy.train(tmp_path, change, inside_compiled=True, steps=3, steps_recorded=1)
    assert (len(backend.graphs), backend.runs) == (1, 9)
    assert b"trainprobe" not in pickle.dumps(models[0])


def test_compiled_update_ends_steps_and_raises_no_alarm(tmp_path):
    @torch.compile(backend="eager")
    def update(optimizer):
        optimizer.step()

    suspect = {"backward": lambda loss, optimizer: (loss.backward(), update(optimizer))}
    toy.assert_healthy(toy.compare(tmp_path, suspect, build=lambda: toy.Toy(0)))


@pytest.mark.parametrize(("inside", "status"), [(False, "inconclusive"), (True, "identical")])
def test_model_inside_a_compiled_function(tmp_path, inside, status):
    def record(name, wrap):
        torch.manual_seed(0)
        model = toy.Toy(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loss = wrap(lambda x: model(x).square().mean())
        with trainprobe.record(model, tmp_path / name, inside_compiled=inside):
            for _ in range(2):
                loss(torch.randn(4, 8)).backward()
                optimizer.step()
        return tmp_path / name

    compiled = record("compiled", torch.compile(backend="eager", fullgraph=True))
    assert open_run(compiled).processes[0].step_numbers == [0, 1]
    verdict = trainprobe.compare(record("eager", lambda function: function), compiled)
    assert verdict.status == status, str(verdict)


def test_exception_in_compiled_code_leaves_no_hook_behind(tmp_path):
    model = in_place(toy.Toy(0), "eager")
    with trainprobe.record(model, tmp_path, inside_compiled=True):
        with pytest.raises(Exception, match=r"mat1 and mat2|same reduction dim"):
            model(torch.ones(3))
        model(torch.ones(8))
    assert not (nn.modules.module._global_forward_hooks or model.head._forward_hooks)
    assert trainprobe.find_nonfinite(tmp_path).status == "clean"


def test_what_if_says_that_it_does_not_reach_compiled_code(tmp_path):
    with pytest.warns(trainprobe.TrainprobeWarning, match="do not reach into compiled"):
        toy.train(tmp_path, lambda model: regional(model, "eager"), widen="head", steps=1)


SCRIPT = """
import torch
model = torch.compile(torch.nn.Sequential(torch.nn.Linear(2, 2)), backend="eager")
model(torch.ones(2))
"""


@pytest.mark.heavy
def test_script_that_loads_the_compiler_itself(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "trainprobe", "run", "-o", "run", "--inside-compiled"]
    done = subprocess.run([*command, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "inside_compiled" in open_run(tmp_path / "run").processes[0].notes[0].text


@pytest.mark.heavy
def test_inductor(tmp_path):
    def run(name, way, **options):
        models = []

        def change(model):
            models.append(model)
            return way(model, "inductor")

        toy.train(tmp_path / name, change, precision="bf16", **options)
        return list(models[0].parameters())

    run("eager", lambda model, _: model)
    expected = run("unrecorded", regional, ranks=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(run("compiled", regional), expected, rtol=0, atol=0)
    run("tapped", regional, inside_compiled=True)
    for name in ("compiled", "tapped"):
        toy.assert_healthy(trainprobe.compare(tmp_path / "eager", tmp_path / name))
    step = open_run(tmp_path / "tapped").processes[0].step(0)
    edges = [i for i in range(len(step.calls)) if step.signature(i).kind.name == "EXIT"]
    assert [step.module_path(i) for i in edges[1:5]] == [
        f"blocks.0{name}" for name in (".norm", ".up", ".down", "")
    ]
