"""Qualifies a GPU or an NPU for recording, and stops within ten minutes.

    python benchmarks/qualify.py [--device npu] [--out report.json] [stage ...]

Each stage runs in a process of its own, so that a crash or a hang costs only that one. A stage that
could not run, or ran out of time, is reported as not checked. Exits with 0 only if all have passed.
The report is the one file to send back. With `--device cpu` it tries itself, without the
stages that need streams and graphs.
"""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from device_conventions import conventions, models
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from trainprobe.capture.torch_base.private import unobserved
from trainprobe.store.reader import open_run

HERE = Path(__file__).parent
TOTAL_SECONDS, NOT_CHECKED = 580, 3
GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


class NotCheckedError(Exception):
    pass


def require(condition: object, text: object) -> None:
    if not condition:
        raise AssertionError(text)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
        self.head = nn.Linear(64, 7)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = checkpoint(self.block, x, use_reentrant=False)
        return self.head(checkpoint(self.block, x, use_reentrant=True))


def train(device, folder, wrap=lambda model: model, around=nullcontext, **options) -> list[bytes]:
    """Three steps, recorded if there is a folder. Returns the bits of the weights."""
    trainprobe.seed_everything(0)
    model, batch = Model().to(device), torch.randn(8, 16, 64).to(device)
    called = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=device.type != "npu")
    with trainprobe.record(model, folder, **options) if folder else nullcontext():
        for _ in range(3):
            with around():
                with torch.autocast(device.type, torch.bfloat16):
                    loss = called(batch).float().cumprod(-1).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return [weight.detach().cpu().numpy().tobytes() for weight in model.parameters()]


def require_identical(reference: Path, suspect: Path) -> None:
    verdict = trainprobe.compare(reference, suspect)
    require(verdict.status == "identical", verdict)


def bits(device, folder: Path) -> None:
    """Recording changes no bit, and both recorders give the same verdict."""
    plain = train(device, None)
    if train(device, None) != plain:
        raise NotCheckedError("two unrecorded trainings differ already")
    for depth in "operators", "modules":
        require(train(device, folder / depth, depth=depth) == plain, f"depth={depth} changes bits")
    with mock.patch.dict(os.environ, TRAINPROBE_RECORDER="python"):
        train(device, folder / "twin", depth="modules")
    require_identical(folder / "twin", folder / "modules")
    require(trainprobe.find_nonfinite(folder / "operators").status == "clean", "it is not clean")


def module_of(device):
    """`torch.cuda` or `torch.npu`"""
    if device.type not in GRAPHS:
        raise NotCheckedError("it needs CUDA or an NPU")
    return torch.get_device_module(device)


def streams(device, folder: Path) -> None:
    """On a side stream that the host runs ahead of, the same values are recorded."""
    module = module_of(device)
    side, load = module.Stream(device), torch.ones(4096, 4096, device=device)

    class OnSideStream:
        def __enter__(self) -> None:
            side.wait_stream(module.default_stream(device))
            module.set_stream(side)
            with unobserved():
                for _ in range(20):
                    load @ load

        def __exit__(self, *details: object) -> None:
            module.set_stream(module.default_stream(device))
            module.default_stream(device).wait_stream(side)

    plain = train(device, folder / "default")
    require(train(device, folder / "side", around=OnSideStream) == plain, "the weights differ")
    require_identical(folder / "default", folder / "side")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, x = nn.Linear(8, 8).to(device), torch.ones(8, device=device)
        with trainprobe.record(model, folder / "waits"):
            model(x).sum().backward()  # the kernels' first checks wait
            module.set_sync_debug_mode("warn")
            for _ in range(20):
                model(x).sum().backward()
            module.set_sync_debug_mode("default")
    waits = sum("called a synchronizing" in str(each.message) for each in caught)
    require(waits <= 1, f"the host waited {waits} times within a step")


def graphs(device, folder: Path) -> None:
    """A graph that is captured while recording replays rightly, also afterwards."""
    module = module_of(device)
    if not hasattr(module, GRAPHS[device.type]):
        raise NotCheckedError("this release captures no graphs")
    warnings.filterwarnings("ignore", ".*CUDA graph")
    model, x = Model().to(device).eval(), torch.randn(8, 16, 64, device=device)
    graph = getattr(module, GRAPHS[device.type])()
    with torch.no_grad():
        with trainprobe.record(model, folder / "run") as run:
            model.block(x)
            with module.graph(graph):
                result = model.block(x)
            run.step()
            model.block(x)
        litter = torch.full((1 << 24,), 7, device=device)  # takes what the recorder has freed
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, model.block(x))
    require((litter == 7).all(), "a replay wrote to memory that was not the graph's")
    require(not open_run(folder / "run").processes[0].problem, "the recording stopped")


def collectives(device, folder: Path) -> None:
    """DDP on one rank."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", HCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = dist.Backend.default_device_backend_map[device.type]
    dist.init_process_group(backend, (folder / "rendezvous").as_uri(), rank=0, world_size=1)

    def wrap(model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model, static_graph=True)

    plain = train(device, None, wrap)
    for name in "ab":
        require(train(device, folder / name, wrap) == plain, "the weights differ")
    dist.destroy_process_group()
    require_identical(folder / "a", folder / "b")
    require(open_run(folder / "a").processes[0].step(1).transfers, "no collective was recorded")


def bug_cases(device, folder: Path) -> None:
    """With the reference on the CPU, it finds what it finds from a suspect on the CPU."""
    from bug_cases import score

    from trainprobe.capture.interventions.randomness import RandomOnCpu

    def record(case, side: str, where: torch.device, run: Path) -> None:
        class Autocast(torch.autocast):
            def __init__(self, device_type: str, *args, **kwargs) -> None:
                super().__init__(where.type, *args, **kwargs)

        with where, mock.patch("torch.autocast", Autocast):
            with RandomOnCpu():
                model, step = case.build(side)
            with trainprobe.record(model, run, dropout=False):
                step()

    def is_right(case, where: torch.device, runs: Path) -> tuple[bool, bool]:
        for side in score.SIDES:
            record(case, side, torch.device("cpu") if side == "reference" else where, runs / side)
        if case.kind == "nan":
            culprit = trainprobe.find_nonfinite(runs / "suspect").culprit
        else:
            culprit = trainprobe.compare(runs / "reference", runs / "suspect").culprit
        return bool(culprit and score.is_right(case, culprit)), score.is_quiet(runs, "control")

    worse, totals = [], torch.zeros(2, 2, dtype=torch.int64)
    cases = [c for c in score.load_cases(HERE / "bug_cases").values() if c.world_size == 1]
    for case in cases:
        try:
            here = is_right(case, device, folder / case.name / "device")
        except Exception as error:
            print(f"{case.name} raised {error!r}")
            here = False, False
        on_cpu = is_right(case, torch.device("cpu"), folder / case.name / "cpu")
        totals += torch.tensor([here, on_cpu])
        if any(a < b for a, b in zip(here, on_cpu, strict=True)):
            worse.append(case.name)
    (found, quiet), (found_on_cpu, quiet_on_cpu) = totals.tolist()
    print(f"found {found} ({found_on_cpu} on the CPU), ", end="")
    print(f"quiet {quiet} of {len(cases)} ({quiet_on_cpu} on the CPU)")
    require(not worse, f"worse than on the CPU: {', '.join(worse)}")


IN_PROCESS = {
    each.__name__: each
    for each in (conventions, bits, models, streams, graphs, collectives, bug_cases)
}


def stages(device: str) -> dict[str, tuple[list[str], int]]:
    """The arguments of `python` for each, and the seconds that it may take."""
    cost = [str(HERE / "overhead.py"), "--device", device, "--rounds", "5"]
    own = {name: ([__file__, "--device", device, "--inside", name], 90) for name in IN_PROCESS}
    large = {"cost_large": ([*cost, "large", "--with-twin"], 120)} if device != "cpu" else {}
    return {
        "kernels": (["-m", "trainprobe", "selftest", "--device", device], 270),
        **own,
        **large,
        "cost_small": ([*cost, "small", "--with-twin"], 60),
        "cost_modules": ([*cost, "small", "--depth", "modules"], 60),
    }


def run_inside(name: str, device: torch.device) -> int:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", trainprobe.TrainprobeWarning)
        try:
            IN_PROCESS[name](device, Path(folder))
        except NotCheckedError as reason:
            print(reason)
            return NOT_CHECKED
    # Each fallback warns, and would pass for the path that is to be qualified.
    own = [str(each.message) for each in caught if each.category is trainprobe.TrainprobeWarning]
    require(not own, own[:1])
    return 0


def run_stage(arguments: list[str], seconds: float) -> dict:
    start, code = time.monotonic(), NOT_CHECKED
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            command = [sys.executable, *arguments]
            code = subprocess.run(command, stdout=output, stderr=output, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            output.write(f"\nit was stopped after {seconds:.0f} s")
        output.seek(0)
        text = output.read().strip()[-20_000:]
    status = {0: "passed", NOT_CHECKED: "not checked"}.get(code, "failed")
    return {"status": status, "seconds": round(time.monotonic() - start), "output": text}


def accelerator() -> str:
    """Empty if there is none."""
    with suppress(ImportError):
        importlib.import_module("torch_npu")  # older releases do not load themselves
    found = (x for x in GRAPHS if hasattr(torch, x) and getattr(torch, x).is_available())
    return next(found, "")


def machine(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version(), "processor": platform.machine()}
    found |= {"torch": torch.__version__, "trainprobe": trainprobe.__version__}
    if device.type in GRAPHS:
        found["name"] = module_of(device).get_device_name(device)
    if torch_npu := sys.modules.get("torch_npu"):
        found["torch_npu"] = torch_npu.__version__
        with suppress(AttributeError, RuntimeError):
            found["cann"] = torch_npu.npu.utils.get_cann_version()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="stage", help=", ".join(stages("cuda")))
    parser.add_argument("--device", default=(present := accelerator()) or "cuda")
    parser.add_argument("--out", type=Path, default="report.json", help="as JSON")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return run_inside(args.inside, torch.device(args.device))
    chosen = stages(args.device)
    if unknown := set(args.names) - set(chosen):
        parser.error(f"there is no stage {min(unknown)}")
    deadline, results = time.monotonic() + TOTAL_SECONDS, {}
    if (kind := args.device.partition(":")[0]) in GRAPHS and kind != present:
        parser.error(f"PyTorch finds no {kind} device. To try this script, give --device cpu")
    report = {"device": args.device, **machine(torch.device(args.device)), "stages": results}
    for name in args.names or chosen:
        arguments, seconds = chosen[name]
        result = results[name] = run_stage(
            arguments, max(min(seconds, deadline - time.monotonic()), 0)
        )
        print(f"{name}: {result['status']} ({result['seconds']} s)", flush=True)
        print("".join(f"    {line}\n" for line in result["output"].splitlines()), end="")
        args.out.write_text(json.dumps(report, indent=1))
    print(f"The report is in {args.out}.")
    statuses = {result["status"] for result in results.values()}
    return 1 if "failed" in statuses else NOT_CHECKED if "not checked" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
