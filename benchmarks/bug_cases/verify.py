"""Check the labels in cases.py with hooks, and print the tables of README.md.

    python verify.py [case ...]

Every side must repeat bit for bit. A suspect must match its fault-free control bit for
bit until the culprit. In a NaN case the first NaN or Inf must show there too.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from cases import CASES
from torch.utils._pytree import tree_leaves


@dataclass
class Event:
    value: torch.Tensor
    blame: tuple[str, str]  # (module, phase) at fault if this is the first wrong value


def record(case, side: str) -> dict[tuple, Event]:
    """Run one step; return its tensors in execution order, keyed by (what, name, count)."""
    model, step = case.build(side)
    events, counts = {}, {}
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def note(what, name, values, module, phase):
        if phase == "forward" and torch._C._current_graph_task_id() != -1:
            phase = "backward"  # a recomputation
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor):
                count = counts[what, name] = counts.get((what, name), -1) + 1
                events[what, name, count] = Event(value.detach().double().clone(), (module, phase))

    def tracked(value):
        return isinstance(value, torch.Tensor) and value.requires_grad

    def watch(name, module):
        parent, received = name.rpartition(".")[0], []

        def on_input_grad(grad):
            note("input gradient", name, grad, name, "backward")
            note("output gradient after use", name, received, name, "backward")
            received.clear()

        def on_output_grad(grad):
            note("output gradient", name, grad, parent, "backward")
            received.append(grad)

        def before(_, args, kwargs):
            note("input", name, (args, kwargs), parent, "forward" if name else "input")
            args = tuple(a.view_as(a) if tracked(a) else a for a in args)
            for alias in filter(tracked, args):
                alias.register_hook(on_input_grad)
            return args, kwargs

        def after(_, args, output):
            note("output", name, output, name, "forward")
            for value in filter(tracked, tree_leaves(output)):
                value.register_hook(on_output_grad)

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(after)

    for name, module in model.named_modules():
        watch(name, module)
    for name, p in parameters.items():
        owner = name.rpartition(".")[0]
        note("parameter", name, p, owner, "parameter")
        p.register_post_accumulate_grad_hook(
            lambda p, name=name, owner=owner: note(
                "local gradient", name, p.grad, owner, "backward"
            )
        )

    def backward(loss):
        note("loss", "", loss, "", "forward")
        torch.autograd.backward(loss)

    with mock.patch.object(torch.Tensor, "backward", backward):
        loss = step()
    for name, p in parameters.items():
        note("final gradient", name, p.grad, "", "backward")
    for name, p in parameters.items():
        note("updated parameter", name, p, "", "optimizer")
    note("returned loss", "", loss, "", "forward")
    return events


def same(a: Event, b: Event) -> bool:
    return a.value.shape == b.value.shape and torch.allclose(a.value, b.value, 0, 0, equal_nan=True)


def error(run, reference, keys) -> float:
    keys = [key for key in keys if key in run and key in reference]
    a, b = (torch.cat([events[key].value.flatten() for key in keys]) for events in (run, reference))
    return 0.0 if torch.equal(a, b) else float((a - b).norm() / b.norm())


def first_non_finite(run):
    """-inf is passed over: masks hold it on purpose."""
    return next((k for k, e in run.items() if (e.value.isnan() | e.value.isposinf()).any()), None)


def check(case, rank: int = 0) -> str:
    runs = {side: record(case, side) for side in ("reference", "control", "suspect")}
    for side, run in runs.items():
        again = record(case, side)
        assert list(run) == list(again) and all(same(run[k], again[k]) for k in run), (
            case.name,
            side,
        )
    reference, control, suspect = runs.values()
    assert first_non_finite(reference) is None and first_non_finite(control) is None, case.name
    assert (first_non_finite(suspect) is not None) == (case.kind == "nan"), case.name

    loss = [("returned loss", "", 0)]
    gradients = [key for key in reference if key[0] == "final gradient"]
    cells = [f"`{case.name}`", case.precision]
    if case.kind == "benign":
        shared = [
            k for k in suspect if k in reference and k[0] == "output" and reference[k].value.any()
        ]
        shared = [k for k in shared if suspect[k].value.shape == reference[k].value.shape]
        worst = max(error(suspect, reference, [key]) for key in shared)
        sizes = worst, error(suspect, reference, loss), error(suspect, reference, gradients)
        return "| " + " | ".join([*cells, *(f"{size:.1e}" for size in sizes), case.note]) + " |"

    first = next(k for k in suspect if k not in control or not same(suspect[k], control[k]))
    if case.culprit_rank in (None, rank):
        fair = [(case.culprit_module, case.culprit_phase), *case.also]
        assert suspect[first].blame in fair, (case.name, first, suspect[first].blame)
        if case.kind == "nan":
            assert suspect[first_non_finite(suspect)].blame in fair, case.name
    else:
        assert first[0] == "final gradient", (case.name, first)  # arrives by all-reduce
    cells += [
        f"`{case.culprit_module or '(root)'}` {case.culprit_phase}",
        f"{first[0]} {first[1]}".strip(),
    ]
    for keys in ([first], loss, gradients):
        cells.append(
            f"{error(suspect, reference, keys):.1e} / {error(control, reference, keys):.1e}"
        )
    alone, noise = error(suspect, control, gradients), error(control, reference, gradients)
    cells.append(f"{alone / noise:.1f}" if noise and case.kind == "fault" else "-")
    return "| " + " | ".join(cells) + " |"


def on_rank(rank: int, names: list[str], store: str, rows):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for name in names:
        row = check(CASES[name], rank)
        if rank == (CASES[name].culprit_rank or 0):
            rows.put((name, row))
    dist.destroy_process_group()


def main(names: list[str]):
    torch.set_num_threads(1)
    rows = {name: check(CASES[name]) for name in names if CASES[name].world_size == 1}
    if parallel := [name for name in names if name not in rows]:
        queue = mp.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(on_rank, (parallel, os.path.join(folder, "store"), queue), nprocs=2)
        rows.update(queue.get() for _ in parallel)

    print(
        "| case | suspect | culprit | measured on | error there | loss | gradients | fault / noise |"
    )
    print("|---" * 8 + "|")
    print(*(rows[name] for name in names if CASES[name].kind != "benign"), sep="\n")
    print("\n| benign pair | suspect | worst module output | loss | gradients | what differs |")
    print("|---" * 6 + "|")
    print(*(rows[name] for name in names if CASES[name].kind == "benign"), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
