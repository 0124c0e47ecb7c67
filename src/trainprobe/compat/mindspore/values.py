"""Describes MindSpore's tensors as dump.json does. They are read on the host."""

from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.capture.mindspore.elements import host_array
from trainprobe.compat import summaries
from trainprobe.compat.dumping.values import BaseValues, Described, Entry
from trainprobe.compat.mindspore import internals
from trainprobe.numerics.scan import fingerprint_array


class Values(BaseValues):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, ms.Tensor)

    def _own(self, value: Any, item: str, entry: Entry) -> Described | None:
        is_type = isinstance(value, ms.Type)
        return {"type": "mindspore.dtype", "value": str(value)} if is_type else None

    def _tensor(self, given: Any, item: str, entry: Entry) -> Described:
        mode = self._config.summary_mode
        described: Described = {"type": "mindspore.Tensor", "dtype": str(given.dtype)}
        described["shape"] = list(given.shape)
        described.update(dict.fromkeys(() if mode == "xor" else summaries.STATISTICS))
        if mode != "statistics":
            described["md5"] = None
        if internals.has_values(given):
            self._read(given, described, item, entry)
        return described

    def _read(self, tensor: Any, described: Described, item: str, entry: Entry) -> None:
        mode, array = self._config.summary_mode, host_array(tensor)
        for dim, begin, length in self._cuts(array.shape):
            array = array.take(range(begin, begin + length), dim)
        described["shape"] = list(array.shape)
        if array.dtype.kind in "SUO":
            return
        if mode != "xor" and array.size:
            measured = np.abs(array) if array.dtype.kind == "c" else array
            self._fill(described, measured.dtype.name, fingerprint_array(np.asarray(measured)))
        if mode != "statistics":
            described["md5"] = (summaries.crc32 if mode == "md5" else summaries.xor)(array)
        if entry.saves and entry.saves(item, described):
            # A .npy file has no bfloat16. The copy also outlasts a write in place.
            kept = array.astype(np.float32 if tensor.dtype == ms.bfloat16 else array.dtype)
            entry.tensors.append((item, described, kept))
