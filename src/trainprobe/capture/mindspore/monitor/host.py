"""Reads tensors on the host, where no kernel can drop a NaN or be missing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.dtypes import numpy_dtype


@contextmanager
def unobserved() -> Iterator[None]:
    """Neither autograd nor a dispatch mode sees what runs inside."""
    with getattr(ms._c_expression, "_DisableMsDispatchMode", nullcontext)(), ms._no_grad():
        yield


def host_array(tensor: Any) -> NDArray[Any]:
    """It may share the tensor's memory."""
    if tensor.dtype == ms.bfloat16:  # asnumpy() refuses it under NumPy 2
        return np.asarray(tensor.float().asnumpy()).astype(numpy_dtype("bfloat16"))
    return np.asarray(tensor.asnumpy())
