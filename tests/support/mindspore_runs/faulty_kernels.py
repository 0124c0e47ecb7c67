"""A faulty device: a dispatch mode below the recorder's spoils what real kernels give.

As a file for `--import`, it stays on for the rest of the process.
"""

import atexit
import itertools
import sys

import mindspore as ms
import numpy as np

import trainprobe

_turns = itertools.count()


def _narrow_accumulator(result, a, b):
    total = np.zeros(result.shape, np.float16)
    for k in range(b.shape[0]):
        total += np.outer(a.asnumpy()[:, k], b.asnumpy()[k]).astype(np.float16)
    result[...] = total


def _one_wrong_element(result, *_):
    result.flat[1] *= 1.001


def _flushed_subnormals(result, *_):
    result[np.abs(result) < np.finfo(result.dtype).tiny] = 0


def _varying(result, *_):
    result.flat[0] = np.nextafter(result.flat[0], np.float32((-1) ** next(_turns) * np.inf))


FAULTS = {
    "MatMulExt": _narrow_accumulator,
    "TanhGrad": _one_wrong_element,
    "Neg": _flushed_subnormals,
    "Sin": _varying,
}


class FaultyDevice(ms.MsDispatchMode):
    def __ms_dispatch__(self, func, args, kwargs=None):
        result = func(*args)
        if func.name in FAULTS:
            FAULTS[func.name](result.asnumpy(), *args)  # it shares the result's memory
        elif func.name == "LayerNorm":  # only the hidden backward kernel reads the mean
            result[1].asnumpy()[...] += 0.01
        return result


def _custom(function):
    return ms.ops.Custom(function, lambda shape: shape, lambda dtype: dtype, "pyfunc")


def wrong_swish(x):
    return x / (1 + np.exp(-1.01 * x))


def naive_log1p(x):
    return np.log(1 + x)


def cube(x):
    return x**3


trainprobe.register_reference("mindspore.wrong_swish")(lambda x: x / (1 + np.exp(-x)))
CUSTOM = {function.__name__: _custom(function) for function in (wrong_swish, naive_log1p, cube)}

if "pytest" not in sys.modules:
    atexit.register(FaultyDevice().__enter__().__exit__, None, None, None)
