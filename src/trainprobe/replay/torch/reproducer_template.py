"""Runs one operator on stored inputs, and compares its results with float64.

    python THIS_FILE [--device DEVICE] [--import MODULE]

It needs torch, safetensors, and the .safetensors file of the same name. It exits with 1 if the
operator is wrong, and with 2 if it cannot be run. That file holds each element's float64 value,
and the error that rounding allows.
"""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

CALL: dict = {}


def restored(value, tensors, device):
    if isinstance(value, list):
        return [restored(item, tensors, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, text),) = value.items()
    if kind == "symbol":
        symbol = vars(torch).get(text)
        known = isinstance(symbol, torch.dtype | torch.layout | torch.memory_format)
        return symbol if known else torch.device(device)
    return tensors[text] if kind == "tensor" else {"float": float, "complex": complex}[kind](text)


def placed(name, tensor, device):
    device, strides = "cpu" if name in CALL["on_host"] else device, CALL["strides"].get(name)
    if strides is None:
        return tensor.to(device, copy=True)
    extent = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
    memory = tensor.new_zeros(max(extent, tensor.numel()))
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    memory.as_strided(tensor.shape, strides)[once].copy_(tensor[once])
    return memory.to(device).as_strided(tensor.shape, strides)


def run(operator, stored, device):
    tensors = {}
    for key, tensor in stored.items():
        if key.startswith("input."):
            name = key.removeprefix("input.").removesuffix(".complex")
            tensor = torch.view_as_complex(tensor) if key.endswith(".complex") else tensor
            tensors[name] = placed(name, tensor, device)
    given = {name: restored(value, tensors, device) for name, value in CALL["arguments"].items()}
    positional = [given.pop(a.name) for a in operator._schema.arguments if not a.kwarg_only]
    returned = operator(*positional, **given)
    for name, result in CALL["results"].items():
        found = tensors.get(name, returned)
        for index in result["at"]:
            found = found[index]
        yield name, found.cpu().resolve_conj()


def is_right(name, found, expected, allowed):
    found = (torch.view_as_real(found) if found.is_complex() else found).flatten()
    if found.shape != expected.shape:
        print(f"{name}: {found.numel()} elements, and there should be {expected.numel()}")
        return False
    top = torch.finfo(found.dtype).max if found.is_floating_point() else torch.inf
    found, expected = found.double(), expected.double()
    error = (found.clamp(-top, top) - expected.clamp(-top, top)).abs()
    error[(found.isnan() & expected.isnan()) | allowed.isinf()] = 0
    wrong, limit = ~(error <= allowed), CALL["results"][name]["limit"]
    relative = float(error.norm() / expected[expected.isfinite()].norm()) if error.any() else 0.0
    print(f"{name}: error against float64 {relative:.2e}" + f" (limit {limit:.2e})" * bool(limit))
    for index in wrong.nonzero().flatten()[:5].tolist():
        print(f"  element {index} is {found[index]:.9g} and should be {expected[index]:.9g}")
    return not wrong.any() and not 0 < limit < relative


def load(name):
    if "trainprobe" not in sys.modules and not importlib.util.find_spec("trainprobe"):
        # A module may register references beside its operators.
        sys.modules["trainprobe"] = SimpleNamespace(register_reference=lambda _: lambda f: f)
    path = Path(name).resolve()
    sys.path.insert(0, str(path.parent if name.endswith(".py") else Path.cwd()))
    if not name.endswith(".py"):
        importlib.import_module(name)
    elif path.stem.isidentifier() and str(path) == getattr(
        importlib.util.find_spec(path.stem), "origin", ""
    ):
        importlib.import_module(path.stem)
    else:
        runpy.run_path(str(path))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default=CALL["device"])
    parser.add_argument("--import", dest="imports", action="append", metavar="MODULE")
    options = parser.parse_args()
    for name in options.imports or CALL["imports"]:
        load(name)
    namespace, name, overload = CALL["operator"]
    operator = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
    if not isinstance(operator, torch._ops.OpOverload):
        parser.error(f"{namespace}.{name} is not defined: name its module with --import")
    torch.backends.cuda.matmul.allow_tf32 = "cuda.matmul" in CALL["reduced_precision"]
    torch.backends.cudnn.allow_tf32 = "cuda.conv" in CALL["reduced_precision"]
    stored = load_file(Path(__file__).with_suffix(".safetensors"))
    first, *again = (dict(run(operator, stored, options.device)) for _ in range(CALL["repeats"]))
    right = True
    for name, found in first.items():
        if f"expected.{name}" in stored:
            right &= is_right(name, found, stored[f"expected.{name}"], stored[f"allowed.{name}"])
        if (shape := CALL["results"][name].get("shape", list(found.shape))) != list(found.shape):
            print(f"{name}: its shape is {list(found.shape)} and should be {shape}")
            right = False
        same = [torch.allclose(found, each[name], 0, 0, equal_nan=True) for each in again]
        if not all(same):
            print(f"{name}: {same.count(False)} of {len(same)} repeats give another result")
            right = False
    print("PASSED" if right else "FAILED")
    return 0 if right else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception as error:  # no verdict on the operator, so not 1
        print(f"cannot run: {type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2)
