"""Checks PyTorch's own operator samples (OpInfo), forward and backward, as outside cases.

    pip install expecttest hypothesis
    python benchmarks/operator_samples.py [--types float32 bfloat16] [--device cuda] [name ...]

Stock kernels are taken to be healthy, so each failure is listed: it is a false alarm, or a kernel
that really is less accurate than its class. With --spoil, each result is made wrong before it is
judged, and the share that then fails is the sensitivity.
"""

import argparse
import itertools
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import trainprobe
from trainprobe.replay.examination import examine, verdict
from trainprobe.replay.torch import online
from trainprobe.schema.dtypes import roundoff
from trainprobe.store.reader import open_run


def run(info, sample) -> None:
    with suppress(Exception):  # a sample that PyTorch itself refuses
        results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
        tracked = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
        torch.autograd.backward(tracked, [torch.randn_like(result) for result in tracked])


def spoiling(way: str):
    """Errors of 16 roundoffs in 16 bits, and of one fp16 roundoff in fp32; or one element off by
    half of the largest."""

    def examine_spoiled(kernel, call, actual):
        name, array = next(iter(actual.items()), ("", np.zeros(0)))
        unit = roundoff(array.dtype.name)
        wide = np.nan_to_num(array.real.astype(np.float64), posinf=0, neginf=0).reshape(-1)
        if array.dtype.kind == "c" or unit < 1e-9 or np.abs(wide).max(initial=0) < 1e-3:
            return verdict("exempt", "there is nothing to spoil")
        spoiled = array.astype(np.float64).reshape(-1)
        if way == "noise":
            spoiled *= 1 + np.resize([1, -1], wide.size) * max(16 * unit, 2.0**-11)
        else:
            spoiled[np.isfinite(spoiled).argmax()] += np.abs(wide).max() / 2
        spoiled = spoiled.astype(array.dtype).reshape(array.shape)
        return examine(kernel, call, {**actual, name: spoiled})

    return examine_spoiled


def checks_of(info, dtype, args):
    """Each computing call's operator and check, and the seconds without and with checking."""
    torch.manual_seed(args.seed)
    tracked = dtype in info.supported_backward_dtypes(args.device) and info.supports_autograd
    samples = info.sample_inputs(args.device, dtype, requires_grad=tracked)
    samples = list(itertools.islice(samples, args.samples))
    started = time.process_time()
    for sample in samples:
        run(info, sample)
    plain = time.process_time() - started
    with tempfile.TemporaryDirectory() as folder:
        with trainprobe.record([], folder, check=True):
            for sample in samples:
                run(info, sample)
        checked = time.process_time() - started - plain
        process = open_run(folder).processes[0]
        assert not process.problem, process.problem
        steps = [process.step(number) for number in process.step_numbers]
    found = [(step.signature(i).name, c) for step in steps for i, c in step.checks.items()]
    return found, plain, checked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=6, help="of each operator and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spoil", choices=["noise", "element"])
    args = parser.parse_args()
    if args.spoil:
        online.examine = spoiling(args.spoil)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    infos = [i for i in op_db if i.name in args.names or not (args.names or "jiterator" in i.name)]
    for name in args.types:
        dtype, results, operators = getattr(torch, name), Counter(), {}
        seconds = [0.0, 0.0]
        for info in infos:
            if dtype not in info.supported_dtypes(args.device):
                continue
            found, *times = checks_of(info, dtype, args)
            seconds = [a + b for a, b in zip(seconds, times, strict=True)]
            for operator, check in found:
                results[check.result] += 1
                seen = operators.setdefault(operator, set())
                odd = ("passed",) if args.spoil else ("failed", "unchecked")
                if check.result in odd and check.result not in seen:
                    print(f"  {check.result} {operator} in {info.name}: {check.reason}", flush=True)
                seen.add(check.result)
        judged = sum(bool(seen & {"passed", "failed"}) for seen in operators.values())
        failing = sum("failed" in seen for seen in operators.values())
        print(
            f"{name}: {results.total():,} calls, {dict(results)}; {judged} of {len(operators)} "
            f"operators checked, {failing} with a failure; "
            f"{(seconds[1] - seconds[0]) / results.total() * 1e3:.2f} ms a call",
            flush=True,
        )


if __name__ == "__main__":
    main()
