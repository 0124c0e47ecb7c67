"""Coverage, false failures and cost of record(check=True) on healthy models.

PYTHONPATH=benchmarks python benchmarks/check_models.py [--device cuda] [--pretrained]
"""

import argparse
import tempfile
import time
import warnings
from collections import Counter
from contextlib import nullcontext

import torch
import transformers
from mutations import architectures

import trainprobe
from trainprobe.store.reader import open_run

PRECISIONS = {"fp32": None, "bf16": None, "amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}
TEXT = "Rain fell on the harbour all morning, and the boats stayed in. " * 9


def build(name: str):
    torch.manual_seed(0)
    if name in architectures.ARCHITECTURES:
        batch = architectures.batch(name, torch.Generator().manual_seed(0))
        return architectures.build(name, "sdpa", 0.1), batch
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    return model, {**batch, "labels": batch["input_ids"]}


def measure(name: str, precision: str, device: str) -> None:
    model, batch = build(name)
    dtype, autocast = torch.bfloat16 if precision == "bf16" else None, PRECISIONS[precision]
    model.to(device, dtype)
    batch = {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in batch.items()}
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    with tempfile.TemporaryDirectory() as folder:
        for recording in nullcontext(), nullcontext(), trainprobe.record(model, folder, check=True):
            started = time.perf_counter()
            with recording:
                with torch.autocast(device, autocast, enabled=autocast is not None):
                    loss = model(**batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                loss.item()
            seconds.append(time.perf_counter() - started)
        step = open_run(folder).processes[0].step(0)
    results = Counter(check.result for check in step.checks.values())
    share = (results["passed"] + results["failed"]) / results.total()
    print(
        f"{name} {precision}: {share:.1%} of {results.total():,} calls checked, "
        f"{results['failed']} failed, {seconds[2] / seconds[1]:.0f}x step time",
        flush=True,
    )
    odd = {
        step.signature(index).name: check
        for index, check in step.checks.items()
        if check.result in ("failed", "unchecked")
    }
    for operator, check in odd.items():
        print(f"  {check.result} {operator}: {check.reason}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS))
    parser.add_argument("--pretrained", action="store_true", help="distilgpt2, not small models")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for name in ["distilbert/distilgpt2"] if args.pretrained else architectures.ARCHITECTURES:
        for precision in args.precisions:
            measure(name, precision, args.device)


if __name__ == "__main__":
    main()
