"""Writes what msprobe and MindSpore dump. With `faulty`, the last value is NaN or differs."""

import json
import math
import zipfile

import numpy as np


def _tensor(number, is_nan=False):
    scale = math.nan if is_nan else 1.0 + number
    described = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2, 4]}
    described |= {"Max": scale, "Min": -scale, "Mean": scale / 9, "Norm": 2 * scale}
    return described | {"requires_grad": True}


def dump(folder, count, faulty, rank=0):
    entries, parents, stacks = {}, {}, {}
    for n in range(count):
        call = {"input_args": [_tensor(n), [{"type": "int", "value": 3}]], "input_kwargs": {}}
        call["output"] = [_tensor(n + 1)]
        operator, module = f"Functional.linear.{n}.forward", f"Module.layers.{n}.Linear.forward.0"
        entries[operator], entries[module] = call, call | {"parameters": {"weight": _tensor(-n)}}
        parents[operator], parents[module] = module, None
        stacks[str(n)] = [[operator], [f"File /a/model.py, line {n}, in forward, \n y = f(x)"]]
    for turn, n in enumerate(reversed(range(count)), count + 1):
        gradient = _tensor(turn + 0.5, faulty and not n)
        call = {"input": [_tensor(turn)], "output": [_tensor(turn + 1), gradient]}
        entries[f"Functional.linear.{n}.backward"] = call
        entries[f"Module.layers.{n}.Linear.parameters_grad.0"] = {"weight": [gradient]}
    (own := folder / "step0" / f"rank{rank}").mkdir(parents=True)
    content = {"task": "statistics", "level": "mix", "version": 2.5e1, "data": entries}
    for name, data in ("dump", content), ("construct", parents), ("stack", stacks):
        (own / f"{name}.json").write_text(json.dumps(data, indent=1))


def dump_ranks(folder, count, faulty):
    for rank in range(count):
        dump(folder, 2, faulty and rank == count - 1, rank)


def _graph(count):
    """The IR's lines, and each kernel's operator, name, inputs and output."""
    lines = [f"%para{n}_l.{n}.w: <Ref[Tensor[Float32]], (2, 4)>" for n in range(1, count + 1)]
    lines += ["%para0_x: <Tensor[Float32], (2, 4)>", "subgraph @kernel_graph0() {"]
    kernels, last = [], "%para0_x"
    for n in range(1, count + 1):
        name = f"Default/l-CellList/{n}-Block/Mul-op0"
        lines += [
            f"  %{3 * n}(a) = Load(%para{n}_l.{n}.w, UMonad[U])",
            f'  %{3 * n + 1}(b) = PrimFunc_Mul({last}, %{3 * n}) attrs: {{unique_id: "7"}}',
            f"      # Fullname with scope: ({name})",
            "      # In file /a/net.py:8~9, 4~30/    def construct(self, x):/",
            "      # In file /a/net.py:9, 15~25/        return x * self.w/",
        ]
        kernels.append(("Mul", name, (n, -n), n + 1))
        last = f"%{3 * n + 1}"
    for turn, n in enumerate(range(count, 0, -1), count + 1):
        name = f"Gradients/Default/l-CellList/{n}-Block/Grad_Mul/Mul-op0"
        lines += [
            f"  %{3 * n + 2}(c) = PrimFunc_Mul({last}, %{3 * n + 1}) "
            'attrs: {forward_unique_id: "7"}',
            f"      # Fullname with scope: ({name})",
        ]
        kernels.append(("Mul", name, (turn, n + 1), turn + 1))
        last = f"%{3 * n + 2}"
    lines += [f"  %1(d) = MakeTuple({last}, Tensor(value=[[1 2]\n [3 4]]), (I64(0), I64(1)))"]
    return [*lines, "  %2(e) = TupleGetItem(%1, I64(0))", "  Return(%2)", "}"], kernels


def _kernel_tensors(folder, count, faulty):
    lines, kernels = _graph(count)
    (graphs := folder / "rank_0" / "graphs").mkdir(parents=True)
    (graphs / "ms_output_trace_code_graph_0.ir").write_text("\n".join(lines) + "\n")
    (folder / "rank_0/Net/0/0").mkdir(parents=True)
    for number, (operator, name, inputs, output) in enumerate(kernels):
        output = math.nan if faulty and number == len(kernels) - 1 else output
        slots = [*(("input", *each) for each in enumerate(inputs)), ("output", 0, output)]
        for time, slot in enumerate(slots, 9 * number):
            yield operator, name.replace("/", "_"), time, *slot


def kernel_files(folder, count, faulty):
    for operator, name, time, side, slot, value in _kernel_tensors(folder, count, faulty):
        file = f"{operator}.{name}.0.0.{time}.{side}.{slot}.DefaultFormat.Float32.npy"
        np.save(folder / "rank_0/Net/0/0" / file, np.full((2, 4), value, np.float32))


def kernel_statistics(folder, count, faulty):
    lines = ["Op Type,Op Name,Timestamp,IO,Slot,Data Type,Shape,Max Value,Min Value,L2Norm Value"]
    for *start, value in _kernel_tensors(folder, count, faulty):
        cells = *start, "float32", '"(2,4)"', value, value - 1, abs(2 * value)
        lines.append(",".join(map(str, cells)))
    (folder / "rank_0/Net/0/0/statistic.csv").write_text("\n".join(lines) + "\n")


def monitor(folder, count, faulty, names=3, ranks=2):
    header = "vpp_stage,name,step,micro_step,norm,min,max,nans,shape,dtype\n"
    for rank in range(ranks):
        (own := folder / f"Dec03_21-34-40-rank{rank}-0123abcd").mkdir()
        for kind in "actv", "grad_reduced":
            rows = [
                f'0,l.{n}.weight,{step},0,{1 + n + step % 3 / 9},-1.0,2.0,0,"[4, 4]",float32\n'
                for step in range(count)
                for n in range(names)
            ]
            if faulty and (rank, kind) == (ranks - 1, "actv"):
                rows[-1] = rows[-1].replace("2.0,0,", "nan,3,")
            (own / f"{kind}_0-{count - 1}.csv").write_text(header + "".join(rows))


def monitor_names(folder, count, faulty):
    monitor(folder, 40, faulty, names=count)


def monitor_ranks(folder, count, faulty):
    monitor(folder, 40, faulty, ranks=count)


def gradient_probe(folder, count, faulty):
    for step in range(count):
        (own := folder / "rank0" / f"step{step}").mkdir(parents=True)
        np.save(own / "a.weight.npy", np.arange(16).reshape(4, 4) % 3 > 0)
        norm = "nan" if faulty and step == count - 1 else 3.5
        (own.parent / f"grad_summary_{step}.csv").write_text(
            'param_name,MD5,"(-inf, 0]","(0, inf)",=0,max,min,norm,shape\n'
            f'a.weight,0a1b2c3d,0.5,0.5,0.0,1.0,-1.0,{norm},"[4, 4]"\n'
        )


def single_save(folder, count, faulty):
    for step in range(count):
        (own := folder / f"data/loss/step{step}/rank0").mkdir(parents=True)
        np.save(own / "loss.0.npy", np.arange(4.0) + (faulty and step == count - 1))
        (own / "loss.json").write_text(json.dumps({"0": {"shape": [4], "norm": 1.0}}))
    (folder / "configurations.json").write_text(json.dumps({"lr": 0.1, "sizes": [1, {"a": 2}]}))


def pack(folder, count, faulty):
    members = {"env": {"HCCL_DETERMINISTIC": "True"}, "hyperparameters/a.json": {"lr": [0.1]}}
    members["random/rank0.json"] = {"torch.randn": [{"count": 1, "stack": ["a"]}]}
    for step in range(count):
        numbers = {"max": 1.0, "min": 0.0, "mean": 0.5, "norm": 2 + faulty * (step == count - 1)}
        members[f"weights/step{step}/rank0/weight.json"] = {"a.weight": numbers | {"norm": 2}}
        members[f"dataset/step{step}/rank0/dataset.json"] = {"args": {"0": numbers}}
    with zipfile.ZipFile(folder / "pack.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("pip"), "torch=2.6.0\n")
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), json.dumps(content), zipfile.ZIP_DEFLATED)


def hyperparameters(folder, count, faulty):
    lines = ["base: &base {lr: 1e-4, betas: [0.9, 0.95]}"]
    for n in range(count):
        lines.append(f"part{n}:\n  <<: *base\n  size: {n + (faulty and n == count - 1)}")
    (folder / "config.yaml").write_text("\n".join(lines) + "\n")


def script(folder, count, faulty):
    lines = ["#!/bin/bash", "LR=${LR:-1e-4} # a comment", 'ARGS=(--lr "$LR" --n $((2 * 3)))']
    lines += ['torchrun --nproc_per_node 2 train.py "${ARGS[@]}" \\']
    lines += [f"  --size-{n} {n + (faulty and n == count - 1)} \\" for n in range(count)]
    (folder / "launch.sh").write_text("\n".join([*lines, "  --bf16\n"]))


def mapping(folder, count, faulty):
    """With a dump and a checkpoint to apply it to."""
    from safetensors.numpy import save_file

    dump(folder / ".dump", count, False)
    weights = {f"layers.{n}.weight": np.full(2, n + 0.0) for n in range(count)}
    save_file(weights, folder / ".weights")
    lines = [f"layers.{n}: 'layers.{n}'" for n in range(1, count)]
    (folder / "names.yaml").write_text("\n".join(["# names", "'*.0': '*.0'", *lines]) + "\n")
