"""The floating-point operations and the bytes of a call, from the shapes of its inputs.

As in `torch.utils.flop_counter`, only matrix products, convolutions and attention have FLOPs,
a multiply-add counts as two, and a causal mask saves none.
"""

import math
import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trainprobe.operators.entry import Role
from trainprobe.operators.rules import summing
from trainprobe.operators.table import lookup, short_name
from trainprobe.schema.profile import Inputs, Shape
from trainprobe.schema.records import POINTWISE, REDUCTION

# They choose among other operators, which see the inputs after autocast.
COMPOSITE = ("aten::linear", "aten::matmul", "aten::scaled_dot_product_attention")
_ATTENTION = re.compile(r"_?scaled_dot_product_(?!attention_math)\w*attention")
_SIZES = {"64": 8, "32": 4, "16": 2}


class Work(NamedTuple):
    flop: int | None  # None if it has some, which its inputs do not show
    bytes: int | None  # the least: each input is read once, and each output written once
    dtype: str
    sizes: Shape = ()  # of a matrix product: rows, inner size and columns


def has_flops(name: str) -> bool:
    """`name` is an operator's, as `aten::mm`, or the type of one of Ascend's kernels."""
    if "::" not in name:
        return bool(re.search(r"MatMul|Matmul|^Conv\dD|FlashAttention", name))
    op = lookup(_short(name))
    if op.name.startswith("conv") and op.name[4].isdigit():  # these call `convolution`
        return False
    is_attention = Role.ATTENTION in op.roles and not op.name.endswith("_math")
    is_convolution = "convolution" in op.name or "conv_depthwise" in op.name
    is_recurrent = Role.RECURRENT in lookup(op.name.removesuffix("_backward")).roles
    return is_attention or is_convolution or is_recurrent or op.rule is summing.matrix_product


def work_of(name: str, inputs: Inputs) -> Work:
    tensors = [n for n, dtype in enumerate(inputs.dtypes) if dtype]
    if not tensors:
        return Work(None if has_flops(name) else 0, None, "")
    dtype = inputs.dtypes[max(tensors, key=inputs.elements.__getitem__)]
    read = sum(inputs.elements[n] * _size(inputs.dtypes[n]) for n in tensors)
    if not has_flops(name):
        return Work(0, _moved(name, inputs, tensors, read, dtype), dtype)
    with suppress(ValueError, IndexError, ZeroDivisionError):  # inputs of another form
        flop, written, sizes = _arithmetic(name, inputs)
        return Work(flop, read + written * _size(dtype), dtype, sizes)
    return Work(None, None, dtype)


def _short(name: str) -> str:
    return short_name(name.replace("::", "."))


def _size(dtype: str) -> int:
    return _SIZES.get(dtype[-2:], 1)


def _moved(name: str, inputs: Inputs, tensors: list[int], read: int, dtype: str) -> int | None:
    """None where an operator may read only a part of its inputs, or writes an unknown amount."""
    if "::" not in name or "_foreach_" in name:
        return None
    op, first = lookup(_short(name)), inputs.elements[tensors[0]] * _size(inputs.dtypes[tensors[0]])
    if Role.OVERWRITES in op.roles or op.name == "copy":
        return read
    if op.traits & POINTWISE:
        with suppress(ValueError):
            shape = np.broadcast_shapes(*(inputs.shapes[n] for n in tensors))
            size = 1 if Role.COMPARES in op.roles else _size(dtype)
            return read + (first if name.endswith("_") else math.prod(shape) * size)
    if Role.SOFTMAX in op.roles or re.search("(layer|batch|group|rms)_norm", op.name):
        return read + first
    return read if op.traits & REDUCTION else None


def _arithmetic(name: str, inputs: Inputs) -> tuple[int, int, Shape]:
    """FLOPs, the elements written, and the sizes of a product."""
    shapes, short = inputs.shapes, _short(name)
    if "::" not in name:
        if not re.fullmatch(r"(Batch)?MatMul(V\d)?", name):
            raise ValueError
        # Either input may be transposed.
        *batch, rows, columns = inputs.outputs[0]
        if any(len(shape) > 3 and shape[-2] == 16 >= shape[-1] for shape in shapes):  # in tiles
            raise ValueError
        return _product((*batch, rows, math.prod(shapes[0][-2:]) // rows), (columns,), columns)
    if _ATTENTION.match(short):
        return _attention(shapes, short.endswith("backward"))
    if short in ("convolution", "_convolution"):
        return _convolution(inputs)
    if short == "convolution_backward":
        gradient, image, weight = shapes[:3]
        is_transposed, wanted = inputs.scalars[7] == "True", inputs.scalars[10].split(",")[:2]
        flop = 2 * math.prod(weight) * _positions(image if is_transposed else gradient)
        made = [shape for shape, on in zip((image, weight), wanted, strict=True) if "True" in on]
        return flop * len(made), sum(map(math.prod, made)), ()
    if short == "linear":
        return _product(shapes[0], shapes[1][::-1], shapes[1][0] if shapes[1][1:] else 1)
    if short in ("mm", "bmm", "matmul", "_scaled_mm", "addmm", "baddbmm", "mv", "addmv", "dot"):
        left, right = shapes[1:3] if "add" in short else shapes[:2]
        batch = list(np.broadcast_shapes(left[:-2], right[:-2]))
        return _product((*batch, *left[-2:]), right, right[-1] if right[1:] else 1)
    raise ValueError


def _product(left: Shape, right: Shape, columns: int) -> tuple[int, int, Shape]:
    if not (left and right):
        raise ValueError
    rows = left[-2] if left[1:] else 1
    return 2 * math.prod(left) * columns, math.prod(left[:-1]) * columns, (rows, left[-1], columns)


def _attention(shapes: tuple[Shape, ...], is_backward: bool) -> tuple[int, int, Shape]:
    """Backward computes the scores again, and then four gradients."""
    query, key, value = shapes[is_backward : is_backward + 3]
    scores = 2 * math.prod(query[:-1]) * key[-2]
    if is_backward:
        return scores * (3 * query[-1] + 2 * value[-1]), sum(map(math.prod, shapes[1:4])), ()
    return scores * (query[-1] + value[-1]), math.prod(query[:-1]) * value[-1], ()


def _positions(image: Shape) -> int:
    return image[0] * math.prod(image[2:])


def _convolution(inputs: Inputs) -> tuple[int, int, Shape]:
    image, weight = inputs.shapes[:2]
    if inputs.scalars[6] == "True":  # transposed: the weight is applied at each input position
        return 2 * math.prod(weight) * _positions(image), 0, ()
    positions = image[0]
    settings = [[int(n) for n in text.strip("[]").split(",")] for text in inputs.scalars[3:6]]
    for axis, (size, reach) in enumerate(zip(image[2:], weight[2:], strict=True)):
        stride, padding, dilation = (each[axis % len(each)] for each in settings)
        positions *= max((size + 2 * padding - dilation * (reach - 1) - 1) // stride + 1, 0)
    return 2 * math.prod(weight) * positions, positions * weight[0], ()
