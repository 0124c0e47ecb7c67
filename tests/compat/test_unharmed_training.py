import copy
import errno
import gc
import io
import json
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trainprobe
from support.dumping import Net, batch, debugging, dump, entries, file_of
from trainprobe import TrainprobeError, TrainprobeWarning
from trainprobe.compat.dump_writer import DumpWriter
from trainprobe.compat.pytorch.values import Values


class Awkward(nn.Module):
    """Tensors with many readers, writes in place, randomness and both kinds of checkpoint."""

    def __init__(self):
        super().__init__()
        self.net, self.wide = Net(), nn.Linear(4, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        self.norm, self.lstm = nn.BatchNorm1d(3), nn.LSTM(8, 8)

    def forward(self, x):
        h = self.wide(x)
        h = self.layer(h) + checkpoint(self.net.block, h, use_reentrant=False) + h.sin() * h
        h = checkpoint(self.net.block, self.norm(h), use_reentrant=True) + self.lstm(h)[0]
        h[:, 0] *= 2
        return h.prod(-1).sum() + self.net(x).sum() + torch.rand(1).sum() * h.max(1).values.sum()


def outcome(debugger=None):
    model = Awkward()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(2):
        if debugger:
            debugger.start(model)
        losses.append(model(batch()))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        if debugger:
            debugger.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [*losses, *gradients, *model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.heavy(but={"task": ["statistics"]})
@pytest.mark.parametrize(
    ("task", "level"), [("statistics", "mix"), ("tensor", "L0"), ("overflow_check", "L1")]
)
def test_the_training_keeps_its_bits(tmp_path, task, level):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with debugging(tmp_path, task, level) as debugger:
            dumped = outcome(debugger)
    assert [str(each.message) for each in caught] == []
    assert all(map(torch.equal, dumped, outcome()))
    recomputed = [entry for entry in entries(tmp_path).values() if entry.get("is_recompute")]
    assert bool(recomputed) == (task != "overflow_check")


def test_every_patch_is_undone(tmp_path):
    owners = torch, torch.Tensor, functional, torch.linalg, torch.distributed, torch.jit
    dump(tmp_path / "first")  # PyTorch loads some of its parts on first use
    before = [dict(vars(owner)) for owner in owners]
    dump(tmp_path / "second")
    for owner, names in zip(owners, before, strict=True):
        assert vars(owner).keys() == names.keys()
        assert all(vars(owner)[name] is value for name, value in names.items())
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_what_knows_functions_by_identity_still_works(tmp_path):
    def scripted(x):
        return functional.relu(torch.tanh(x))

    early = nn.TransformerEncoderLayer(4, 1, 4)
    with debugging(tmp_path) as debugger:
        debugger.start(model := Net())
        model.kept = functional.gelu
        model(batch())
        with torch.device("meta"):
            assert torch.arange(2).is_meta
        torch.save([early, model], io.BytesIO())
        assert torch.jit.script(scripted)(batch()).min() == 0
        assert torch.func.vmap(torch.func.grad(lambda x: (x * x).sum()))(batch()).max() == 4
        assert copy.deepcopy(model).kept == functional.gelu
        debugger.stop()
        assert pickle.loads(pickle.dumps(model)).kept is functional.gelu
    assert "Module.last.Linear.forward.0" in entries(tmp_path)


@pytest.mark.filterwarnings("error::trainprobe.TrainprobeWarning")
@pytest.mark.parametrize("mode", ["statistics", "md5", "xor"])
def test_odd_values_do_not_stop_the_dump(tmp_path, mode):
    freed, cycle = torch.ones(4), []
    freed.untyped_storage().resize_(0)
    cycle.append(cycle)
    odd = [
        torch.eye(2).to_sparse(),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        torch.ones(2).to(torch.float8_e4m3fn),
        torch.tensor([1j, 2]).conj(),
        torch.empty(0, 2),
        torch.empty(2, device="meta"),
        torch.tensor(3, dtype=torch.uint16),
        freed,
        {1: cycle, "text": "\udc80", "array": np.array(["a"]), "huge": 10**30, "object": object()},
    ]
    model = nn.Sequential(nn.Identity())
    with debugging(tmp_path, "tensor", summary_mode=mode) as debugger:
        debugger.start(model)
        for value in odd:
            model(value)
        with torch.inference_mode():
            model(torch.ones(2))
    described = [entry["output"][0] for entry in entries(tmp_path).values()]
    assert len(described) == len(odd) + 1
    assert [n for n, each in enumerate(described) if "data_name" not in each] == [5, 7, 8]


def test_a_graph_without_backward_is_freed(tmp_path):
    model = Net()
    gc.disable()
    try:
        with debugging(tmp_path) as debugger:
            debugger.start(model)
            x = batch()
            watched = weakref.ref(x)
            model(x)
            del x
            assert watched() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [(DumpWriter, "add", OSError(errno.ENOSPC, "No space left")), (Values, "_fill", KeyError(1))],
)
def test_a_failure_gives_one_warning_and_an_incomplete_dump(
    tmp_path, monkeypatch, owner, method, error
):
    with debugging(tmp_path / "whole") as debugger:
        outcome(debugger)
    original, calls = getattr(owner, method), iter(range(10**6))

    def failing(*args):
        if next(calls) == 20:
            raise error
        return original(*args)

    monkeypatch.setattr(owner, method, failing)
    warned = pytest.warns(TrainprobeWarning, match="dumping stopped in step 0")
    with warned as caught, debugging(tmp_path / "cut") as debugger:
        dumped = outcome(debugger)
    assert len(caught) == 1
    assert all(map(torch.equal, dumped, outcome()))
    with pytest.raises(json.JSONDecodeError):
        json.loads(file_of(tmp_path / "cut").read_text())
    verdict = trainprobe.compare(tmp_path / "whole", tmp_path / "cut")
    assert (verdict.status, "suspect is incomplete" in str(verdict)) == ("inconclusive", True)


def test_an_unwritable_folder_is_refused_before_the_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TrainprobeError, match="Choose another dump_path"):
        dump(tmp_path, top={"dump_path": str(tmp_path / "file" / "dump")})


def test_the_trainings_exception_passes_and_its_call_is_kept(tmp_path):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dump(tmp_path, x=torch.ones(2, 5))
    failed = entries(tmp_path)["Functional.linear.0.forward"]
    assert (failed["input_args"][0]["shape"], "output" in failed) == ([2, 5], False)


@pytest.mark.heavy
def test_compiled_code_stays_as_it_is(tmp_path):
    model, graphs = Net(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model.block.compile(backend=backend, fullgraph=True)
    with pytest.warns(TrainprobeWarning, match="Block is compiled"):
        found = dump(tmp_path, model=model)
    assert torch.equal(model(batch()), Net()(batch()))
    assert len(graphs) == 1
    assert "Module.last.Linear.backward.0" in found
