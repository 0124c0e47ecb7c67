"""Writes checkpoints and tensor files. With `faulty`, the last weight has one other element."""

import argparse
import json
import warnings

import numpy as np
import torch
from safetensors.torch import save_file


def _weights(count, faulty, name="layers.{}.linear_qkv.weight"):
    values = torch.randn(count, 6, 8, generator=torch.Generator().manual_seed(0))
    values[-1, -1, -1] += faulty
    return {name.format(n): values[n].clone() for n in range(count)}


def safetensors(folder, count, faulty):
    weights, files = list(_weights(count, faulty).items()), {}
    for number, part in enumerate((weights[::2], weights[1::2]), 1):
        save_file(dict(part), folder / (file := f"model-{number:05}-of-00002.safetensors"))
        files |= dict.fromkeys(dict(part), file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def renamed(folder, count, faulty):
    """So that only values can pair the two sides."""
    name = "h.{}.attn.weight" if faulty else "layers.{}.qkv.weight"
    save_file(_weights(count, faulty, name), folder / "model.safetensors")


def large_tensor(folder, count, faulty):
    values = torch.randn(count, 1024, generator=torch.Generator().manual_seed(0))
    values[-1, -1] += faulty
    save_file({"weight": values}, folder / "model.safetensors")


def torch_file(folder, count, faulty, **options):
    state = {"model": _weights(count, faulty), "args": argparse.Namespace(lr=0.1, sizes=(1, 2))}
    state["optimizer"] = {"state": {0: {"step": torch.ones(())}}, "param_groups": [{"lr": {1}}]}
    torch.save(state, folder / "model.pt", **options)


def old_torch_file(folder, count, faulty):
    torch_file(folder, count, faulty, _use_new_zipfile_serialization=False)


def distributed(folder, count, faulty):
    """Megatron's form: one tensor of all layers, with a chunk for each."""
    import torch.distributed.checkpoint as dcp

    class Stacking(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            chunk, size = dcp.metadata.ChunkStorageMetadata, torch.Size
            properties = dcp.metadata.TensorProperties(torch.float32)
            return dcp.SavePlan([
                dcp.WriteItem(
                    dcp.metadata.MetadataIndex("layers.linear_qkv.weight", size((n, 0, 0))),
                    dcp.planner.WriteItemType.SHARD,
                    tensor_data=dcp.planner.TensorWriteData(
                        chunk(size((n, 0, 0)), size((1, 6, 8))), properties, size((count, 6, 8))
                    ),
                )
                for n in range(count)
            ])  # fmt: skip

        def create_global_plan(self, plans):
            return dcp.default_planner.create_default_global_save_plan(plans)

        def resolve_data(self, item):
            return layers[item.index.offset[0]]

    layers = list(_weights(count, faulty).values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({}, checkpoint_id=folder, planner=Stacking())
    (folder / "metadata.json").write_text("{}")


def megatron(folder, count, faulty):
    args = argparse.Namespace(tensor_model_parallel_size=2, swiglu=True)
    for rank in range(2):
        model = {name: x.chunk(2)[rank].clone() for name, x in _weights(count, faulty).items()}
        model["norm.weight"] = torch.ones(3)
        (own := folder / "iter_0000007" / f"mp_rank_{rank:02}").mkdir(parents=True)
        torch.save({"args": args, "model": model}, own / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("7\n")


def zero(folder, count, faulty):
    """Stage 3 on two ranks."""
    weights = _weights(count, faulty)
    (step := folder / "global_step7").mkdir(parents=True)
    for rank in range(2):
        model = {"module": dict.fromkeys(weights, torch.empty(0))}
        model["param_shapes"] = [{name: x.shape for name, x in weights.items()}]
        flat = torch.cat([x.flatten().chunk(2)[rank] for x in weights.values()])
        state = {"zero_stage": 3, "partition_count": 2, "fp32_flat_groups": [flat]}
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, step / f"{name}_model_states.pt")
        torch.save({"optimizer_state_dict": state}, step / f"{name}_optim_states.pt")
    (folder / "latest").write_text(step.name)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def save_mindspore(weights, path):
    """Each tensor in two pieces, as those over 512 MiB are."""

    def field(number, data):
        return varint(number * 8 + 2) + varint(len(data)) + data

    with path.open("wb") as file:
        for name, x in weights.items():
            head = b"".join(b"\x08" + varint(n) for n in x.shape) + field(2, b"Float32")
            for piece in np.array_split(x.numpy().ravel(), 2):
                tensor = head + field(3, piece.tobytes())
                file.write(field(1, field(1, name.encode()) + field(2, tensor)))


def mindspore(folder, count, faulty):
    save_mindspore(_weights(count, faulty), folder / "model.ckpt")


def tensor_files(folder, count, faulty):
    for number, (name, x) in enumerate(_weights(count, faulty).items()):
        if number % 2:
            torch.save(x.T, folder / f"{name}.pt")
        else:
            np.save(folder / f"{name}.npy", x.numpy())
