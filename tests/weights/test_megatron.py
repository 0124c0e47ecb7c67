"""The folders are written here, by Megatron's rules, so that it need not be installed."""

import argparse
import itertools
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

LAYERS, EXPERTS = 4, 2
CUTS = {
    "self_attention.linear_qkv.weight": ((32, 16), 0),
    "self_attention.linear_qkv.bias": ((32,), 0),
    "self_attention.linear_qkv.layer_norm_weight": ((16,), None),
    "self_attention.linear_proj.weight": ((16, 16), 1),
    "self_attention.linear_proj.bias": ((16,), None),
    "mlp.router.weight": ((EXPERTS, 16), None),
    "mlp.experts.local_experts.{}.linear_fc1.weight": ((24, 16), "gated"),
    "mlp.experts.local_experts.{}.linear_fc2.weight": ((16, 12), 1),
}
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.fixture
def whole():
    torch.manual_seed(0)
    found = {EMBEDDING: torch.randn(40, 16)}
    for layer, expert, name in itertools.product(range(LAYERS), range(EXPERTS), CUTS):
        found[f"decoder.layers.{layer}.{name.format(expert)}"] = torch.randn(CUTS[name][0])
    return found


def share(x, axis, rank, size):
    if axis == "gated":
        return torch.cat([half.chunk(size)[rank] for half in x.chunk(2)])
    return x if axis is None else x.chunk(size, axis)[rank].clone()


def save(whole, folder, tp=1, pp=1, vpp=1, ep=1):
    sizes = {"tensor": tp, "pipeline": pp, "expert": ep}
    args = argparse.Namespace(
        swiglu=True, **{f"{k}_model_parallel_size": n for k, n in sizes.items()}
    )
    layers, experts = LAYERS // pp // vpp, EXPERTS // ep
    for t, p, e in itertools.product(range(tp), range(pp), range(ep)):
        state = {"args": args, "iteration": 7, "optimizer": {"step": torch.ones(1)}}
        for v in range(vpp):
            model = state["model" if vpp == 1 else f"model{v}"] = {"x._extra_state": None}
            if (p, v) == (0, 0):
                model[EMBEDDING] = share(whole[EMBEDDING], 0, t, tp)
            if (p, v) == (pp - 1, vpp - 1) and pp > 1:
                model["output_layer.weight"] = share(whole[EMBEDDING], 0, t, tp)
            for layer, expert, name in itertools.product(range(layers), range(experts), CUTS):
                number = (v * pp + p) * layers + layer
                x = whole[f"decoder.layers.{number}.{name.format(e * experts + expert)}"]
                local = f"decoder.layers.{layer}.{name.format(expert)}"
                model[local] = share(x, CUTS[name][1], t, tp)
        name = f"mp_rank_{t:02}" + f"_{p:03}" * (pp > 1) + f"_{e:03}" * (ep > 1)
        (inner := folder / "iter_0000007" / name).mkdir(parents=True)
        torch.save(state, inner / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("7\n")
    return folder


@pytest.mark.parametrize(
    "layout", [{"tp": 2}, {"pp": 2}, {"ep": 2}, {"tp": 2, "pp": 2, "vpp": 2, "ep": 2}], ids=str
)
def test_shards_are_joined(diff, whole, tmp_path, layout):
    folder = save(whole, tmp_path / "megatron", **layout)
    code, answer = diff(whole, folder)
    assert code == 0 and {pair["paired_by"] for pair in answer["pairs"]} <= {"name", "tie"}
    name = "decoder.layers.2.mlp.experts.local_experts.1.linear_fc1.weight"
    whole[name][13, 5] += 1
    culprit = diff(whole, folder)[1]["culprit"]
    assert culprit["suspect"] == name and "at [13, 5]" in culprit["reason"]
    shutil.rmtree(max((folder / "iter_0000007").iterdir()))
    assert "too few" in diff(whole, folder)[1]["error"]


def test_replicas_that_differ_and_cuts_that_are_not_known(diff, whole, tmp_path):
    folder = save(whole, tmp_path / "megatron", tp=2)
    for rank, file in enumerate(files := sorted(folder.rglob("*.pt"))):
        state = torch.load(file, weights_only=False)
        state["model"]["custom.weight"] = torch.full((2, 2), float(rank))
        torch.save(state, file)
    code, answer = diff(folder, folder)
    assert (code, answer["counts"]["unchecked"]) == (3, 1)
    state["model"]["decoder.layers.1.mlp.router.weight"] += 1
    torch.save(state, files[1])
    assert "copies in mp_rank_00 and mp_rank_01" in diff(whole, folder)[1]["culprit"]["reason"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stacked_layers_of_the_distributed_format(diff, whole, tmp_path):
    stacked = {EMBEDDING: whole[EMBEDDING]}
    for name in CUTS:
        rows = [
            [f"decoder.layers.{i}.{name.format(e)}" for e in range(EXPERTS)] for i in range(LAYERS)
        ]
        x = torch.stack([torch.stack([whole[each] for each in row]) for row in rows])
        key = name.replace("local_experts.{}", "experts")
        stacked[f"decoder.layers.{key}"] = x if "{}" in name else x[:, 0].clone()
    dcp.save(stacked, checkpoint_id=(folder := tmp_path / "iter_0000001"))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert diff(whole, folder)[1]["status"] == "identical"
