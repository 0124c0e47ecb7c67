"""The stages of qualify.py that ask a device what the tests' stand-ins only assume."""

import sys
from pathlib import Path

import torch
from torch import nn

import trainprobe
from trainprobe.capture.device.proofs import proven_fingerprints
from trainprobe.capture.torch.settings import reduced_precision
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.store.reader import open_run

aten = torch.ops.aten
CPU, FRACTAL_NZ = torch.device("cpu"), 29
MODELS = {"llama": torch.bfloat16, "resnet": torch.float32}


def conventions(device: torch.device, folder: Path) -> None:
    """Prints how the device differs from the CPU, and requires what the recorder relies on."""
    torch.manual_seed(0)
    image, weight = 3 * torch.randn(4, 16, 12, 12), torch.randn(16, 16, 3, 3)
    x, exact = image.to(device), nn.functional.conv2d(image.double(), weight.double())
    error = (nn.functional.conv2d(x, weight.to(device)).cpu() - exact).norm() / exact.norm()
    switches = [each for each in reduced_precision() if each.startswith(device.type)]
    print(f"an fp32 convolution errs by {error:.1e}, with the switches {switches}")
    running = torch.zeros(16).to(device), torch.ones(16).to(device)
    saved = aten.native_batch_norm(x, None, None, *running, True, 0.1, 1e-5)[2].cpu().mean()
    print(f"for a deviation of 3, batch norm saves {saved:.2g}")
    for name, result in (
        ("max pool's indices", aten.max_pool2d_with_indices(x, [2, 2])[1]),
        ("dropout's mask", aten.native_dropout(x, 0.5, True)[1]),
        ("a cast to float64", x.double()),
    ):
        print(f"{name}: {result.dtype}, {list(result.shape)} for {list(x.shape)}")
    wrong = [] if error < 1e-5 or f"{device.type}.conv" in switches else ["convolution's precision"]
    if not torch.allclose(*(_dropout_gradient(each, folder) for each in (CPU, device))):
        wrong.append("the gradient of dropout under random_on_cpu")
    if device.type == "npu" and not _reads_blocks(device):
        wrong.append("the fingerprint of a tensor in FRACTAL_NZ")
    if wrong:
        raise AssertionError(f"wrong: {', '.join(wrong)}")


def _dropout_gradient(device: torch.device, folder: Path) -> torch.Tensor:
    x = torch.ones(5, 37).to(device).requires_grad_()
    torch.manual_seed(0)
    with trainprobe.record(None, folder / "dropout", random_on_cpu=True, overwrite=True):
        nn.functional.dropout(x, 0.3).sum().backward()
    return x.grad.cpu()


def _reads_blocks(device: torch.device) -> bool:
    if "torch_npu" in sys.modules:
        torch.npu.config.allow_internal_format = True
    host, pending = torch.randn(24, 40).half(), proven_fingerprints()
    pending.add(0, torch.ops.npu._npu_format_cast(host.to(device), FRACTAL_NZ))
    return [found[:8] for _, found in pending.collect()] == [fingerprint_host(host)[:8]]


def models(device: torch.device, folder: Path) -> None:
    """A Llama and a ResNet agree with the CPU's, and none of their operators fails its check."""
    from mutations.architectures import batch, build

    wrong = []
    for name, dtype in MODELS.items():
        for run, where, check in ("cpu", CPU, False), ("device", device, True):
            torch.manual_seed(0)
            model = build(name, "sdpa", 0.0).to(dtype).to(where)
            data = batch(name, torch.Generator().manual_seed(0))
            data = {key: each.to(where) for key, each in data.items()}
            with trainprobe.record(model, folder / name / run, check=check):
                model(**data).loss.backward()
        verdict = trainprobe.compare(folder / name / "cpu", folder / name / "device")
        print(f"{name}: {verdict}")
        step, names = open_run(folder / name / "device").processes[0].step(0), {}
        for index, check in step.checks.items():
            names.setdefault(check.result, {})[step.signature(index).name] = check.reason
        print("passed their checks:", *sorted(names.get("passed", ())))
        for result in "unchecked", "failed":
            for operator, reason in names.get(result, {}).items():
                print(f"{result}: {operator}, {reason}")
        wrong += [name] * (not verdict.passed or "failed" in names)
    if wrong:
        raise AssertionError(f"wrong: {', '.join(wrong)}")
