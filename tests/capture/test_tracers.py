"""Scripts also trace and export their models, and autograd checks what was written in place."""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch.export import export

import trainprobe

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*deprecated", "error::trainprobe.TrainprobeWarning"
)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x).view(x.shape[0], -1) * 2


def watching(how, model, optimizer, folder):
    if how == "monitor":
        return trainprobe.monitor(model, optimizer, folder, measures="default,activations")
    return contextlib.nullcontext() if how is None else trainprobe.record(model, folder, **how)


def traced(model, x):
    return torch.jit.trace(model, x).inlined_graph


def exported(model, x):
    return export(model, (x,), strict=True).graph


@pytest.mark.parametrize("how", [{}, {"depth": "modules"}, "monitor"], ids=str)
@pytest.mark.parametrize("graph_of", [traced, pytest.param(exported, marks=pytest.mark.heavy)])
def test_graph_is_that_of_an_unrecorded_run(tmp_path, graph_of, how):
    graphs = []
    for each in how, None:
        model, x = nn.Sequential(Scaled(8, 4), nn.ReLU()), torch.ones(3, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watching(each, model, optimizer, tmp_path):
            model(x).sum().backward()
            optimizer.step()
            graphs.append(re.sub(r"___torch_mangle_\d+\.|%[\w.]+|#.*", "", str(graph_of(model, x))))
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("options", [{}, {"random_on_cpu": True}, {"widen": "0"}], ids=str)
def test_backward_after_a_foreach_update_is_still_refused(tmp_path, options):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    with trainprobe.record(model, tmp_path, **options):
        loss = model(torch.ones(3, 4)).sum()
        loss.backward(retain_graph=True)
        before = model[1].weight._version
        optimizer.step()
        assert model[1].weight._version == before + 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
