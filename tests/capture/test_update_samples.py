"""The raw elements that a run keeps around each update."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import trainprobe
from trainprobe.formats.runs import open_run
from trainprobe.numerics.samples import elements, sampled
from trainprobe.schema.records import SAMPLED


def test_a_sample_spans_its_tensor_and_crosses_the_columns():
    chance = random.Random(0)
    for _ in range(500):
        rows, columns = chance.randint(1, 3000), chance.choice([1, 2, 3, 64, 96, 4096])
        places = range(rows * columns)[sampled(rows * columns)]
        assert min(rows * columns, SAMPLED) / 3 <= len(places) <= SAMPLED
        assert places[-1] >= 0.8 * (rows * columns - 1)
        assert len({each % columns for each in places}) == min(len(places), columns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_samples_are_the_elements_in_row_major_order(tmp_path, dtype):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 8, 3).to(dtype, memory_format=torch.channels_last)
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.1), []
    with trainprobe.record(model, tmp_path):
        for _ in range(2):
            model(torch.randn(2, 3, 5, 5, dtype=dtype)).sum().backward()
            seen = [model.weight.detach().clone(), model.weight.grad.clone()]
            optimizer.step()
    update = open_run(tmp_path).step(0, 1).updates[0]
    state = optimizer.state[model.weight]
    for sample, tensor in [
        (update.before["weight"], seen[0]),
        (update.before["gradient"], seen[1]),
        (update.after["weight"], model.weight),
        (update.after["state.exp_avg"], state["exp_avg"]),
        (update.after["state.step"], state["step"]),
    ]:
        due = tensor.detach().flatten().double().numpy()[sampled(math.prod(tensor.shape))]
        np.testing.assert_array_equal(elements(sample), due)
    assert elements(update.before["state.step"]) == [1]
