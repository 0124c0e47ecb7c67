"""What is asked of each class of operator. docs/check.md gives the table and its reasons."""

import math
import re
from collections import Counter
from typing import NamedTuple

from trainprobe.operators import Role, lookup, short_name
from trainprobe.operators.entry import EXACT, GENERAL, NARROW_SUM, THRESHOLD, ULP, WIDE_SUM
from trainprobe.operators.precision import is_reduced
from trainprobe.replay.invocation import Invocation
from trainprobe.schema.dtypes import TF32_ROUNDOFF, float_format, roundoff
from trainprobe.schema.records import COLLECTIVE, POINTWISE, RANDOM, VIEW, Kind, Signature

ELEMENTWISE = (EXACT, ULP, THRESHOLD)
DRAWS, COMMUNICATES = "it draws random numbers", "it needs other ranks"

# Backward kernels of these families add into their results too, if only for the weights.
_ADDS_IN_BACKWARD = re.compile(r"(pool|upsample|pad|sampler|_norm|convolution|ctc|cdist).*backward")
_COLLECTIVE_NAME = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_scatter|distribute|(^|_)(send|recv|barrier)(_|$)"
)
_GROUP_ARGUMENTS = {"hcom", "group", "group_name", "process_group", "group_ep"}
_TOUCHES_FILES = re.compile(r"file|save|load|print|dump|system|exec")
_FP32, _BF16 = 2.0**-24, 2.0**-8


def computes(signature: Signature) -> bool:
    """Views, allocations and reads of a scalar have nothing to get wrong."""
    if signature.kind != Kind.OPERATOR or signature.traits & VIEW:
        return False
    return Role.NO_ARITHMETIC not in lookup(short_name(signature.name)).roles


def is_stock(signature: Signature) -> bool:
    return signature.name.startswith(("aten.", "prims."))


def exemption(signature: Signature) -> str:
    """Why no check can apply, if that is so."""
    name, arguments = short_name(signature.name), signature.arguments
    communicates = _COLLECTIVE_NAME.search(name) or _GROUP_ARGUMENTS & arguments.keys()
    if signature.traits & COLLECTIVE or (communicates and not is_stock(signature)):
        return COMMUNICATES
    rates = [arguments[key] for key in ("dropout_p", "dropout") if key in arguments]
    rates += [1 - arguments["keep_prob"]] if isinstance(arguments.get("keep_prob"), float) else []
    if arguments.get("train") is not False and (any(rates) if rates else signature.traits & RANDOM):
        return DRAWS
    if _TOUCHES_FILES.search(name) and any(isinstance(a, str) for a in arguments.values()):
        return "it may touch files"
    return lookup(name).exemption if is_stock(signature) else ""


def standard_of(call: Invocation) -> str:
    signature, name = call.signature, call.name
    if not is_stock(signature):
        return GENERAL
    if signature.arguments.get("accumulate") or signature.arguments.get("reduce"):
        return NARROW_SUM
    standard = lookup(name).check
    if not standard and _ADDS_IN_BACKWARD.search(name):
        return NARROW_SUM
    if not standard:
        standard = THRESHOLD if signature.traits & POINTWISE else GENERAL
    is_complex = any(each.array.dtype.kind == "c" for each in call.inputs.values())
    # A complex result errs by its modulus, however small one of its parts is.
    if is_complex and standard in ELEMENTWISE and (standard != EXACT or name in ("abs", "sgn")):
        return GENERAL
    return standard


def may_vary(call: Invocation, standard: str) -> bool:
    """Whether a healthy kernel may add in another order each time."""
    return standard not in (*ELEMENTWISE, WIDE_SUM) or Role.LAST_WRITE_WINS in call.op.roles


class Limits(NamedTuple):
    """What one result may be off by. Factors are on relative errors."""

    standard: str
    roundoff: float  # of the lowest-precision dtype in the call
    ulps: float = 0.0  # for each element
    own: float = 0.0  # times the result
    wide: float = 0.0  # times the result and its sensitivity: rounding in the accumulator
    narrow: float = 0.0  # times its sensitivity: rounding of intermediates
    floor: float = 0.0  # absolute, for each element


def limits_for(call: Invocation, standard: str, dtype: str, size: int) -> Limits:
    """For a result of this dtype and size."""
    number = float_format(dtype)
    arrays = call.floats().values()
    unit = max([roundoff(dtype), *(roundoff(array.dtype.name) for array in arrays)])
    if number is None or standard == EXACT:
        return Limits(standard, unit, narrow=unit * (standard != EXACT))
    wide = min(unit, _FP32)
    if standard == ULP:
        return Limits(standard, unit, ulps=2.0, own=2 * (unit - number.roundoff), narrow=2 * unit)
    # Library functions and matrix units flush what is subnormal in fp32.
    floor = max(number.spacing, min(number.spacing / number.roundoff, 2.0**-125))
    if standard == THRESHOLD:
        return Limits(standard, unit, own=4 * unit, wide=32 * wide, narrow=4 * unit, floor=floor)
    terms, device = _terms(call, size), call.device.partition(":")[0]
    own, narrow = 1.5 * unit, unit
    if standard == WIDE_SUM:
        # cuBLAS may round partial sums, and a bias is added after the product has been rounded.
        own, narrow = (
            1.2 * unit,
            unit * (device == "cuda" or call.name.startswith(("add", "badd", "linear"))),
        )
        narrow /= 2
    elif standard == NARROW_SUM:
        own = narrow = unit * (1.5 + math.sqrt(terms) / 2)
        floor *= math.sqrt(terms)
    product = "mm" if "linalg" in call.name else call.name  # solvers multiply matrices inside
    if unit == _FP32 and is_reduced(product, device, call.reduced_precision):
        narrow = max(narrow, 2 * (_BF16 if device == "cpu" else TF32_ROUNDOFF))
        own = max(own, narrow)  # cutting off bits shrinks every product
    return Limits(standard, unit, 0.0, own, wide * (64 + 2 * math.sqrt(terms)), narrow, floor)


def _terms(call: Invocation, size: int) -> float:
    """How many terms one element of a result may be the sum of."""
    shapes = [each.array.shape for each in call.inputs.values() if each.array.size] or [()]
    if call.name in ("embedding_dense_backward", "index_add"):
        index = next(x for x in map(call.tensor, ("indices", "index")) if x is not None)
        return _most_repeats(index.reshape(-1).tolist())
    if "conv" in call.name:
        return max(math.prod(s) / min(s[:2]) if len(s) > 2 else 1 for s in shapes)
    longest = max(max(shape, default=1) for shape in shapes)
    return max(max(map(math.prod, shapes)) / max(size, 1), longest)


def _most_repeats(indices: list[int]) -> int:
    return max(Counter(indices).values(), default=1)
