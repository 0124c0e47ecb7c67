"""Build the native recorder, check the fingerprint kernels on this machine, and time them."""

import argparse
from typing import TYPE_CHECKING, Any

from trainprobe.cli.options import add_shared
from trainprobe.cli.output import print_answer

if TYPE_CHECKING:
    from trainprobe.capture.device.selftest import Outcome

EXAMPLES = "  trainprobe selftest\n  trainprobe selftest --device cuda --json"

_EXIT_CODES = {"passed": 0, "failed": 1, "inconclusive": 3}


def declare(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "--device", detail="(default: the accelerator, or else the CPU)")
    add_shared(parser, "--json")


def execute(options: argparse.Namespace) -> int:
    from dataclasses import asdict

    from trainprobe.capture.frameworks import TORCH

    TORCH.require()
    from trainprobe.capture.device import selftest

    device = selftest.named_device(options.device)
    recorder = _recorder()
    outcomes = selftest.examine(device, recorder["native"])
    is_whole = not (recorder["problem"] or any(outcome.unchecked for outcome in outcomes))
    status = "passed" if is_whole else "inconclusive"
    status = "failed" if any(outcome.wrong for outcome in outcomes) else status
    data = {
        "status": status,
        "device": str(device),
        "recorder": recorder,
        "kernels": list(map(asdict, outcomes)),
    }
    lines = [f"{status.upper()}  fingerprints on {device}", ""]
    if recorder["native"]:
        lines.append(f"native recorder: built and checked, in {recorder['file']}")
    else:
        lines.append(f"native recorder: not used: {recorder['problem'] or 'it is switched off'}")
    for outcome in outcomes:
        lines += _lines(outcome, selftest.LARGE_BYTES, selftest.SMALL_ELEMENTS)
    return print_answer(options, data, "\n".join(lines), _EXIT_CODES[status])


def _recorder() -> dict[str, Any]:
    from trainprobe.capture.native import build

    if not build.is_wanted():
        return {"native": False, "file": None, "problem": ""}
    try:
        file = build.library(insist=True)
        build.loaded()
    except build.UnavailableError as error:
        return {"native": False, "file": None, "problem": str(error)}
    return {"native": True, "file": str(file), "problem": ""}


def _lines(outcome: "Outcome", large_bytes: int, small_elements: int) -> list[str]:
    lines = [f"\n{outcome.name}: {outcome.checked} tensors checked"]
    lines += [f"  wrong: {text}" for text in outcome.wrong]
    lines += [f"  not checked: {text}" for text in outcome.unchecked]
    for speed in outcome.speeds:
        what = f"{large_bytes >> 20} MB of {speed.tensor}"
        ratio = speed.gb_per_s / speed.sum_gb_per_s
        lines.append(f"  {what:32}{speed.gb_per_s:8.1f} GB/s, {ratio:.2f}x the speed of torch.sum")
    if outcome.small_tensor_us is not None:
        what = f"each tensor of {small_elements:,} elements"
        lines.append(f"  {what:32}{outcome.small_tensor_us:8.1f} microseconds")
    return lines
