"""Writes CANN's kernel dumps. The protobuf package encodes them, and each element of a tiled
layout is placed by its own index, so nothing here is shared with the reader."""

import math
import struct
from functools import cache

import numpy as np

DTYPES = {
    "float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int32": 7, "int64": 8, "bool": 11,
    "float64": 12, "complex64": 16, "bfloat16": 27, "float8_e5m2": 34, "float8_e4m3fn": 35,
}  # fmt: skip
LAYOUTS = {
    "NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "NHWC1C0": 6, "C1HWNC0": 9,
    "NC1HWC0_C04": 12, "HWCN": 16, "FRACTAL_ZZ": 28, "FRACTAL_NZ": 29, "NDC1HWC0": 32,
    "FRACTAL_Z_3D": 33,
}  # fmt: skip
START = 1_700_000_000_000_000
_MESSAGES = {
    "Shape": "*uint64 dim 1",
    "OriginalOp": "string name 1, uint32 output_index 2, int32 data_type 3, int32 format 4",
    "Output": "int32 data_type 1, int32 format 2, Shape shape 3, OriginalOp original_op 4, "
    "uint64 size 6, Shape original_shape 7, int32 sub_format 8, uint64 address 9",
    "Input": "int32 data_type 1, int32 format 2, Shape shape 3, uint64 size 5, "
    "Shape original_shape 6, int32 sub_format 7, uint64 address 8, uint32 input_type 11",
    "Space": "uint64 size 3",
    "DumpData": "string version 1, uint64 dump_time 2, *Output output 3, *Input input 4, "
    "*Space buffer 5, string op_name 6, *Space space 8",
}


@cache
def dump_data():
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="cann.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for kind, own, number in map(str.split, fields.split(", ")):
            field = message.field.add(name=own, number=int(number))
            field.label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    (pool := descriptor_pool.DescriptorPool()).Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("DumpData"))


def _tiles(size, edge):
    return (size + edge - 1) // edge


def laid_out(array, layout, order="NCHW", edge=16, groups=1, padding=0):
    """`order` names the axes of `array`. A tile is 16 by `edge`."""
    at = np.indices(array.shape)
    if layout in ("FRACTAL_NZ", "FRACTAL_ZZ"):
        *batch, rows, columns = array.shape
        outer = [_tiles(rows, 16), _tiles(columns, edge)], [at[-2] // 16, at[-1] // edge]
        counts, tile = (each[:: -1 if layout == "FRACTAL_NZ" else 1] for each in outer)
        shape, place = (*batch, *counts, 16, edge), (*at[:-2], *tile, at[-2] % 16, at[-1] % edge)
    else:
        n, c, d, h, w = (at[order.index(x)] if x in order else 0 for x in "NCDHW")
        ns, cs, ds, hs, ws = (array.shape[order.index(x)] if x in order else 1 for x in "NCDHW")
        block, blocks = 0, 1
        if groups > 1:
            own = ns // groups
            fits = (k for k in range(1, groups) if not (k * cs % edge or k * own % 16))
            joined, group = next(fits, groups), n // own
            block, blocks = group // joined, _tiles(groups, joined)
            n, c = group % joined * own + n % own, group % joined * cs + c
            ns, cs = joined * own, joined * cs
        c1, c0, c1s = c // edge, c % edge, _tiles(cs, edge)
        row = (((block * ds + d) * c1s + c1) * hs + h) * ws + w
        fractal = (
            (blocks * ds * c1s * hs * ws, _tiles(ns, 16), 16, edge),
            (row, n // 16, n % 16, c0),
        )
        shape, place = {
            "NC1HWC0": ((ns, c1s, hs, ws, edge), (n, c1, h, w, c0)),
            "NHWC1C0": ((ns, hs, ws, c1s, edge), (n, h, w, c1, c0)),
            "C1HWNC0": ((c1s, hs, ws, ns, edge), (c1, h, w, n, c0)),
            "NDC1HWC0": ((ns, ds, c1s, hs, ws, edge), (n, d, c1, h, w, c0)),
            "FRACTAL_Z": fractal,
            "FRACTAL_Z_3D": fractal,
        }[layout.removesuffix("_C04")]
    stored = np.full(shape, padding, array.dtype)
    stored[place] = array
    return stored


def tensor(array, layout="ND", spare=0, fields=None, **how):
    """Its fields and its bytes. `spare` bytes follow them, as in a device's buffer."""
    is_plain = layout in ("ND", "NCHW", "NHWC", "HWCN")
    stored = array if is_plain else laid_out(array, layout, **how)
    data = stored.tobytes() + b"\xff" * spare
    described = {
        "data_type": DTYPES[array.dtype.name],
        "format": LAYOUTS[layout],
        "shape": {"dim": stored.shape},
        "original_shape": {"dim": array.shape},
        "sub_format": how.get("groups", 0),
        "size": len(data),
        "address": 0x12C0_0001_3000,
    }
    return described | (fields or {}), data


def write_kernel(folder, kernel, time, inputs=(), outputs=(), stream=2, workspace=b"", ending=""):
    """`kernel` is `<type>.<name>`. A tensor is an array, or what `tensor` returns."""
    inputs, outputs = (
        [x if isinstance(x, tuple) else tensor(x) for x in side] for side in (inputs, outputs)
    )
    header = dump_data()(
        version="2.0",
        dump_time=START + time,
        op_name=kernel.partition(".")[2],
        input=[fields for fields, _ in inputs],
        output=[fields for fields, _ in outputs],
        space=[{"size": len(workspace)}] * bool(workspace),
    ).SerializeToString()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{kernel}.{time % 65536}.{stream}.{START + time}{ending}"
    data = b"".join(data for _, data in (*inputs, *outputs))
    path.write_bytes(struct.pack("<Q", len(header)) + header + data + workspace)
    return path


def _layers(count, faulty):
    draw = np.random.default_rng(0)
    x = draw.normal(size=(2, 5, 3, 3)).astype(np.float16)
    for n in range(count):
        weight = draw.normal(size=x.shape).astype(np.float16)
        y = np.tanh(x + weight)
        y[0, 0, 0, 0] = math.nan if faulty and n == count - 1 else y[0, 0, 0, 0]
        yield n, x, weight, y
        x = y


def kernel_files(folder, count, faulty):
    layouts = "NC1HWC0", "FRACTAL_NZ", "ND", "FRACTAL_Z"
    for n, x, weight, y in _layers(count, faulty):
        inputs = [tensor(x, layouts[n % 3], spare=32), tensor(weight, "FRACTAL_Z", groups=2)]
        outputs = [tensor(y, layouts[(n + 1) % 3])]
        own = folder / "20240101120000/0/net/1/0"
        path = write_kernel(own, f"Fused.layer_{n}", n, inputs, outputs, 2 + n % 2, b"log")
        if n == 1:
            path.rename(own / "1234567890123456789")
            (own / "mapping.csv").write_text(f"1234567890123456789,{path.name}\n")


def kernel_statistics(folder, count, faulty):
    (own := folder / "20240101120000/0").mkdir(parents=True)
    for n, *tensors in _layers(count, faulty):
        lines = [
            "Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value,Min Value,Avg Value,"
            "Count,Nan Count,Negative Inf Count,Positive Inf Count"
        ]
        for slot, x in zip(("Input,0", "Input,1", "Output,0"), tensors, strict=True):
            measures = ",".join(
                f"{f(x.astype(float)):.6g}" for f in (np.nanmax, np.nanmin, np.nanmean)
            )
            lines.append(f"{slot},180,DT_FLOAT16,ND,2x5x3x3,{measures},90,{np.isnan(x).sum()},0,0")
        (own / f"Fused.layer_{n}.{n}.2.{START + n}.csv").write_text("\n".join(lines) + "\n")
