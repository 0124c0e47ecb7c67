"""Builds the native recorder with sanitizers, and records trainings that strain it.

    python benchmarks/sanitize_recorder.py {address,thread} [--pytest ARGUMENT ...]

`address` includes undefined behaviour. With --pytest, those tests run instead. PyTorch and Python
are not instrumented, so only the recorder's own accesses are checked. Exits with 77 if the compiler
has no sanitizers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from trainprobe.capture import journal
from trainprobe.capture.native import build
from trainprobe.store.reader import open_run

UNAVAILABLE = 77
KINDS = {
    "address": ("libasan.so", ["-fsanitize=address,undefined", "-fno-sanitize=vptr"]),
    "thread": ("libtsan.so", ["-fsanitize=thread"]),
}
VARIABLES = {
    "ASAN_OPTIONS": "detect_leaks=0",  # Python itself leaks at exit
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": "ignore_noninstrumented_modules=1:halt_on_error=1:die_after_fork=0",
    "OMP_NUM_THREADS": "1",
}


class Deep(torch.autograd.Function):
    """Past a depth of 60, a pool's threads run the nested backward passes."""

    @staticmethod
    def forward(ctx, x, depth, layer):
        ctx.given = x, depth, layer
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        x, depth, layer = ctx.given
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (Deep.apply(x, depth - 1, layer) if depth else layer(x)).backward(gradient)
        return x.grad, None, None


class Model(nn.Module):
    def __init__(self, freed: SimpleQueue) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head, self.freed = nn.Linear(16, 16), freed
        self.head.register_forward_hook(lambda module, args, result: result * 2)

    def forward(self, x: torch.Tensor, step: int) -> torch.Tensor:
        for reentrant in False, True:
            x = checkpoint(self.block, x, use_reentrant=reentrant)
        table = torch.empty(700, 3)
        for row in range(0, 700 if step == 1 else 9):  # more regions than a memory keeps
            table[row] = row
        self.freed.put([x.detach().clone(), table, torch.ones(600, 600).T.exp()])
        gone = torch.ones(40)
        gone.untyped_storage().resize_(0)
        with suppress(RuntimeError):
            x.mm(gone)
        torch.empty(0).set_(torch.ones(5)).resize_(9)[:0].sum()
        torch.eye(3).to_sparse().detach().t().to_dense().cfloat().conj().abs()
        torch._foreach_add_([x.detach() * 1 for _ in range(40)], step * 0.1)
        return Deep.apply(self.head(x), 62, self.head) * (torch.nan if step == 2 else 1)


def strain(folder: Path) -> None:
    journal.FLUSH_SECONDS = 0.001
    warnings.simplefilter("ignore")
    freed: SimpleQueue = SimpleQueue()

    def free() -> None:
        while freed.get():
            pass

    (freeing := threading.Thread(target=free, daemon=True)).start()
    ways = {}, {"depth": "modules"}, {"watch": 1}, {"modules": "head", "tensors": True}
    for number, options in enumerate(ways):
        model = Model(freed)
        optimizer = torch.optim.AdamW(model.parameters())
        with trainprobe.record(model, folder / str(number), **options):
            for step in range(3):
                loss = model(torch.randn(2, 5, 16, requires_grad=True), step).sum()
                loss.backward()
                optimizer.step()
                if not (child := os.fork()):
                    os._exit(int(torch.ones(2).sum()) - 2)
                assert os.waitpid(child, 0)[1] == 0
        process = open_run(folder / str(number)).processes[0]
        assert process.step_numbers and not process.problem, process.problem
    # It is left open, with a graph that has hooks, when the interpreter exits.
    recording = trainprobe.record(model, folder / "open", depth="modules")
    recording.__enter__()
    sys.kept = recording, model(torch.randn(2, 5, 16), 0)
    # PyTorch itself aborts if a daemon thread is freeing a tensor as the interpreter exits.
    freed.put(None)
    freeing.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--built", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, default=[])
    args = parser.parse_args()
    if args.built:
        build.library = lambda insist=False: args.built
        build.loaded()
        if args.pytest:
            import pytest

            return pytest.main(args.pytest)
        strain(args.built.parent)
        return 0
    (name, flags), compiler = KINDS[args.kind], build.find_compiler()
    # The C++ library comes first too, or the sanitizer would not find its exceptions.
    asked = [[*compiler, f"-print-file-name={each}"] for each in (name, "libstdc++.so")]
    runtimes = [subprocess.check_output(each, text=True).strip() for each in asked if compiler]
    if not (runtimes and all(map(os.path.isabs, runtimes))):
        print("the C++ compiler is missing, or has no sanitizers")
        return UNAVAILABLE
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "recorder.so")
        subprocess.run([*build.command(compiler, built), *flags, "-O0", "-g1"], check=True)
        variables = VARIABLES | {"LD_PRELOAD": " ".join(runtimes)}
        command = [sys.executable, __file__, "--built", built, *sys.argv[1:]]
        code = subprocess.run(command, env=os.environ | variables).returncode
    print(f"{args.kind}: {'failed' if code else 'no report'}")
    return code


if __name__ == "__main__":
    sys.exit(main())
