"""Rewrites that span sibling layers: fused products and reordered hidden units."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mutations.job import Job, NoPlace, is_linear, operands
from mutations.rewrites.layers import some

GATED = ("gate_proj", "up_proj", "down_proj")
ATTENTION = [("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v")]
# Nothing but an activation stands between these. The last of each reads the hidden units.
PERCEPTRONS = [GATED, ("c_fc", "c_proj"), ("dense_h_to_4h", "dense_4h_to_h"), ("wi", "wo")]
PERCEPTRONS += [("pwconv1", "pwconv2"), ("intermediate.dense", "output.dense")]


def _groups(job: Job, patterns: list[tuple[str, ...]], test=lambda group: True) -> list[dict]:
    layers = dict(job.places(is_linear, untouched=True))
    paths = [
        [f"{parent}.{child}".lstrip(".") for child in pattern]
        for parent in job.survey.inputs
        for pattern in patterns
    ]
    found = [{name: layers[name] for name in names} for names in paths if {*names} <= {*layers}]
    if not (found := list(filter(test, found))):
        raise NoPlace
    return some(job, found)


def _fused(layers: list[nn.Module], x: Tensor) -> tuple[Tensor, ...]:
    biases = [layer.bias for layer in layers]
    bias = None if any(each is None for each in biases) else torch.cat(biases)
    out = F.linear(x, torch.cat([layer.weight for layer in layers]), bias)
    return out.split([layer.out_features for layer in layers], -1)


def fused_gate_up(job: Job) -> None:
    def forward(mlp, x):
        gate, up = _fused([mlp.gate_proj, mlp.up_proj], x)
        return mlp.down_proj(mlp.act_fn(gate) * up)

    for gate, up, _ in _groups(job, [GATED]):
        parent = gate.rpartition(".")[0]
        job.claim(gate, up)
        job.bypassed |= {gate, up}
        mlp = job.model.get_submodule(parent)
        mlp.forward = partial(forward, mlp)


def fused_qkv(job: Job) -> None:
    """The projection that is called first computes all three, so attention's code can stay."""

    def fits(group):
        same_input = len({job.survey.inputs[name] for name in group}) == 1
        return same_input and len({layer.bias is None for layer in group.values()}) == 1

    def compute(layers, waiting, x):
        first, *others = (part.contiguous() for part in _fused(layers, x))
        waiting[:] = others
        return first

    for group in _groups(job, ATTENTION, fits):
        job.claim(*group)
        first, *others = names = [name for name in job.survey.inputs if name in group]
        waiting: list[Tensor] = []
        group[first].forward = partial(compute, [group[name] for name in names], waiting)
        for name in others:
            group[name].forward = lambda _, waiting=waiting: waiting.pop(0)
            job.readers[name] = first


def _perceptrons(job: Job):
    # Dropout between the layers would meet other units, and a convolution has its own weights.
    plain = not job.config.dropout and job.config.architecture != "segformer"
    for group in _groups(job, PERCEPTRONS + [("fc1", "fc2")] * plain):
        job.claim(*group)
        *writers, reader = group.items()
        units = operands(reader[1], reader[1].weight)[1].shape[1]
        yield writers, reader, torch.tensor(job.chance.sample(range(units), units))


def units_permuted_in_storage(job: Job) -> None:
    def permute(name, layer, part, dimension, order):
        if (weight := getattr(layer, part)) is not None:
            if part == "weight" and not isinstance(layer, nn.Linear):
                dimension = 1 - dimension
            weight.data = weight.data.index_select(dimension, order)
            job.permuted[f"{name}.{part}"] = dimension, order

    for writers, reader, order in _perceptrons(job):
        for name, layer in writers:
            permute(name, layer, "weight", 0, order)
            permute(name, layer, "bias", 0, order)
        permute(*reader, "weight", 1, order)


def units_permuted_in_flight(job: Job) -> None:
    def write(layer, order, x):
        x, weight, bias = operands(layer, x)
        return F.linear(x, weight[order], None if bias is None else bias[order])

    def read(layer, order, x):
        x, weight, bias = operands(layer, x)
        return F.linear(x, weight[:, order], bias)

    for writers, (_, reader), order in _perceptrons(job):
        for _, layer in writers:
            layer.forward = partial(write, layer, order)
        reader.forward = partial(read, reader, order)


REWRITES = {
    rewrite.__name__: rewrite
    for rewrite in (fused_gate_up, fused_qkv, units_permuted_in_storage, units_permuted_in_flight)
}
