"""One small training, recorded or monitored."""

import hashlib
from contextlib import nullcontext
from unittest import mock

import torch
from torch import nn

import trainprobe
from trainprobe.capture import journal

WAYS = ("run", "tensors", "monitor")


def train(
    way,
    folder,
    steps=2,
    *,
    seed=0,
    width=24,
    calls_in_a_frame=7,
    by_hand=True,
    change=None,
    ended=None,
    **options,
):
    """Returns a digest of the last weights. `ended` hears of each step that must be kept."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 2))
    if change:
        change(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches, ended = torch.randn(steps, 4, 3), ended or (lambda step: None)
    if way == "monitor":
        watching = trainprobe.monitor(model, optimizer, folder, measures="all", **options)
    elif way is None:
        watching = nullcontext()
    else:
        watching = trainprobe.record(model, folder, tensors=way == "tensors", **options)
    # Steps are written in many frames, as those of a large model are.
    with mock.patch.object(journal, "BATCH_CALLS", calls_in_a_frame), watching as run:
        for step, batch in enumerate(batches):
            loss = model(batch).square().mean()
            if step and not by_hand:
                ended(step - 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if by_hand and run:
                run.step()
                ended(step)
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    return hashlib.sha256(weights).hexdigest()
