"""Small trainings to look at, and a page's data without a browser."""

import base64
import csv
import gzip
import json
import re
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import trainprobe
from trainprobe.cli.main import main

TAG = '</script><img src=x onerror="isBroken=1"><script>isBroken=1</script><!--'


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.scale = nn.Linear(16, 16), scale

    def forward(self, x):
        y = self.linear(x) * self.scale  # </script><b id="from-source">
        return x + y.tanh()


def record(folder, scale=1.0, dtype=torch.float32, has_gate=False, **options):
    """The second block, which has the scale, is named like a script tag."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, own in ("first", 1.0), (TAG, scale), ("last", 1.0):
        model.add_module(name, Block(own))
    if has_gate:
        model.add_module("gate", Gate())
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), lr=0.01)
    with trainprobe.record(model, folder, **options):
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                model(torch.randn(8, 16).to(dtype)).square().mean().backward()
            optimizer.step()
    return folder


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * self.weight


@contextmanager
def as_rank(rank, world_size):
    """A recording is of that rank, with no process group."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank))
        patch.setenv("WORLD_SIZE", str(world_size))
        yield


def causes_in_table(path):
    """The calls, by rank and step."""
    found = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in (row for row in csv.DictReader(file) if row["result"] == "cause"):
            found.setdefault((int(row["rank"]), int(row["step"])), set()).add(int(row["call"]))
    return found


def written(path, *arguments):
    assert main([*map(str, arguments), "--html", str(path)]) != 2
    return path


def contents(path):
    """The index, and the answers by key."""
    text = path.read_text("utf-8")
    index = json.loads(re.search(r'id="index">([^<]*)</script>', text)[1])
    parts = re.findall(r'<script type="application/gzip" id="([^"]+)">([^<]*)<', text)
    return index, {key: json.loads(gzip.decompress(base64.b64decode(data))) for key, data in parts}


def calls_in(index, side, group):
    """Each as its module and name."""
    return [
        (side["modules"][module]["path"] if module >= 0 else "", side["names"][name])
        for module, name, state in zip(side["module"], side["name"], side["state"], strict=True)
        if index["states"][state][1] == group
    ]
