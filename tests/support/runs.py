"""A small training, and ways to look into what was recorded."""

import torch
from torch import nn

import trainprobe
from trainprobe.numerics.fingerprint import decode
from trainprobe.schema.records import Kind
from trainprobe.store.reader import open_run


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def train(model, steps=2, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        x = (torch.arange(12.0).view(3, 4) / (step + 9)).to(device)
        model(x).square().mean().backward()
        optimizer.step()


def record_training(folder, count=2, **options):
    model = mlp()
    with trainprobe.record(model, folder, **options):
        train(model, count)
    return steps_of(folder)


def process_of(folder, rank=0):
    return open_run(folder).processes[rank]


def steps_of(folder, rank=0):
    """The steps of a run that must be whole."""
    process = process_of(folder, rank)
    steps = [process.step(number) for number in process.step_numbers]
    assert process.problem == ""
    assert all(step.end is not None for step in steps)
    return steps


def find(step, name=None, kind=Kind.OPERATOR, phase=None):
    """Indices of calls."""
    return [
        index
        for index, call in enumerate(step.calls)
        if step.signature(index).kind == kind
        and name in (None, step.signature(index).name)
        and phase in (None, call.phase)
    ]


def calls(step, *args, **kwargs):
    return [step.calls[index] for index in find(step, *args, **kwargs)]


def stats(step, value):
    return decode(step.values[value].fingerprint)
