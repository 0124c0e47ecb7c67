"""Runs one operator on stored inputs, and compares its results with float64.

    python THIS_FILE [--device DEVICE] [--import MODULE]

It needs mindspore, and the .safetensors file of the same name. It exits with 1 if the operator is
wrong, and with 2 if it cannot be run. That file holds each element's float64 value, and the error
that rounding allows.
"""

import argparse
import contextlib
import gc
import importlib.util
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
from safetensors.numpy import load_file

CALL: dict = {}


def restored(value, tensors, is_attribute=False):
    if isinstance(value, list):
        return tuple(restored(item, tensors, is_attribute) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, text),) = value.items()
    if kind == "symbol":
        dtype = getattr(ms.dtype, "bool_" if text == "bool" else text)
        return dtype if is_attribute else ms._c_expression.typing.type_to_type_id(dtype)
    return tensors[text] if kind == "tensor" else float(text)


def placed(name, array):
    dtype, strides = ms.bfloat16 if name in CALL["bfloat16"] else None, CALL["strides"].get(name)
    if strides is None:
        return ms.Tensor(array.copy(), dtype)
    places = sum(i * n for i, n in zip(np.indices(array.shape, sparse=True), strides, strict=True))
    memory = np.zeros(max(places.max() + 1, array.size), array.dtype)
    memory[places] = array
    view = [ms.Tensor(memory, dtype), array.shape, tuple(strides), 0]
    return ms._c_expression.pyboost_as_strided(ms.ops.Primitive("AsStrided"), view)


def find_operator():
    if CALL["custom"]:
        known = (each for each in gc.get_objects() if issubclass(type(each), ms.ops.Custom))
        for custom in known:
            if custom.attrs.get("func_name") == CALL["custom"]:
                return custom
        raise LookupError(f"{CALL['custom']} is not defined: name its module with --import")
    primitive = ms.ops.Primitive(CALL["kernel"])
    if CALL["entry"]:
        entry = getattr(ms._c_expression, "pyboost_" + CALL["entry"])
        return lambda *given: entry(primitive, list(given))
    if not hasattr(ms.ops.auto_generate.gen_ops_prim, CALL["kernel"]):
        kinds = vars(ms.ops.operations._grad_ops) | vars(ms.ops.operations)
        attributes = {name: restored(x, {}, True) for name, x in CALL["attributes"].items()}
        primitive = kinds[CALL["kernel"]](**attributes)
    return lambda *given: ms.ops.Primitive.__call__(primitive, *given)


def run(operator, stored):
    inputs = (key.removeprefix("input.") for key in stored if key.startswith("input."))
    tensors = {name: placed(name, stored[f"input.{name}"]) for name in inputs}
    given = list(restored(CALL["arguments"], tensors))
    if CALL["gradient"]:
        returned = backward(operator, given, tensors[CALL["gradient"]])
    else:
        returned = operator(*given)
    for name, result in CALL["results"].items():
        found = tensors[name] if result["at"] is None else returned
        for index in result["at"] or ():
            found = found[index]
        array = np.array((found.float() if found.dtype == ms.bfloat16 else found).asnumpy())
        top = float(np.finfo(array.dtype).max) if array.dtype.kind == "f" else np.inf
        yield name, (array, 3.3895e38 if found.dtype == ms.bfloat16 else top)


def backward(operator, given, gradient):
    """The gradients of the operator's arguments, by their positions."""
    wanted = [result["at"][0] for result in CALL["results"].values()]

    def forward(*tracked):
        changed = dict(zip(wanted, tracked, strict=True))
        result = operator(*(changed.get(i, value) for i, value in enumerate(given)))
        return result[0] if isinstance(result, tuple) else result

    take = ms.ops.GradOperation(get_all=True, sens_param=True)(forward)
    return dict(zip(wanted, take(*(given[i] for i in wanted), gradient), strict=True))


@np.errstate(all="ignore")
def is_right(name, found, top, expected, allowed):
    found, expected = found.reshape(-1).astype(np.float64), expected.astype(np.float64)
    if found.shape != expected.shape:
        print(f"{name}: {found.size} elements, and there should be {expected.size}")
        return False
    error = np.abs(found.clip(-top, top) - expected.clip(-top, top))
    error[(np.isnan(found) & np.isnan(expected)) | np.isinf(allowed)] = 0
    wrong, limit = ~(error <= allowed), CALL["results"][name]["limit"]
    size = np.linalg.norm(expected[np.isfinite(expected)])
    relative = np.linalg.norm(error) / size if error.any() else 0.0
    print(f"{name}: error against float64 {relative:.2e}" + f" (limit {limit:.2e})" * bool(limit))
    for index in np.flatnonzero(wrong)[:5]:
        print(f"  element {index} is {found[index]:.9g} and should be {expected[index]:.9g}")
    return not wrong.any() and not 0 < limit < relative


def load(name):
    if "trainprobe" not in sys.modules and not importlib.util.find_spec("trainprobe"):
        # A module may register references beside its operators.
        sys.modules["trainprobe"] = SimpleNamespace(register_reference=lambda _: lambda f: f)
    path = Path(name).resolve()
    sys.path.insert(0, str(path.parent if name.endswith(".py") else Path.cwd()))
    return runpy.run_path(str(path)) if name.endswith(".py") else importlib.import_module(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default=CALL["device"])
    parser.add_argument("--import", dest="imports", action="append", metavar="MODULE")
    options = parser.parse_args()
    kind, _, number = options.device.lower().partition(":")
    target = {"cpu": "CPU", "gpu": "GPU", "cuda": "GPU", "ascend": "Ascend", "npu": "Ascend"}[kind]
    ms.set_device(target, int(number or 0))
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
        ms.ops.Reshape()(ms.Tensor([0.0]), (1,))
    modules = [load(name) for name in options.imports or CALL["imports"]]  # keeps their operators
    operator, stored = find_operator(), load_file(Path(__file__).with_suffix(".safetensors"))
    first, *again = (dict(run(operator, stored)) for _ in range(CALL["repeats"]))
    del modules
    right = True
    for name, (found, top) in first.items():
        if (expected := stored.get(f"expected.{name}")) is not None:
            right &= is_right(name, found, top, expected, stored[f"allowed.{name}"])
        if (shape := CALL["results"][name].get("shape", list(found.shape))) != list(found.shape):
            print(f"{name}: its shape is {list(found.shape)} and should be {shape}")
            right = False
        same = [np.array_equal(found, each[name][0], equal_nan=True) for each in again]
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
