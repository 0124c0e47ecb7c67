"""Fingerprints tensors on their device, in plain operators, without waiting for it.

A fingerprint takes some eighty operators, and launching them costs more than running them. So
`add` only copies a small tensor, and copies of one size are later scanned as a batch.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.capture.torch import device_scan
from trainprobe.capture.torch.host_fingerprint import as_real, check_storage, fingerprint_host
from trainprobe.numerics.fingerprint import BUCKETS, Fingerprint, encode, merge
from trainprobe.numerics.placement import pieces, place
from trainprobe.numerics.plain_scan import scan_entries

# Elements scanned at a time. Their temporaries take about 50 bytes each, and there are enough of
# them for a fast GPU to spend as long on an operator as the host spends launching it.
CHUNK = 1 << 22
# Elements that may wait in copies, over all sizes: 64 MB of float32.
STAGED = 1 << 24


@dataclass(slots=True)
class _Entry:
    key: int
    length: int  # of its sketch
    pieces: int = 0
    parts: list[tuple[Fingerprint, int]] = field(default_factory=list)
    sparse: tuple[torch.Tensor, int, tuple[int, ...] | None] | None = None


class _Group(NamedTuple):
    """What the members of a batch share."""

    device: torch.device
    stream: Any
    subclass: type
    layout: device_scan.Layout


@dataclass(slots=True)
class _Batch:
    entries: list[_Entry] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)


class DeviceFingerprints:
    """Fingerprints in the making, which reach the host together."""

    def __init__(self) -> None:
        # Backward runs on a thread per device.
        self._lock = threading.RLock()
        self._entries: list[_Entry] = []
        self._batches: dict[_Group, _Batch] = {}
        self._staged = 0
        self._results: list[tuple[_Group, list[_Entry], torch.Tensor]] = []
        self._streams: set[tuple[torch.device, Any]] = set()

    def __len__(self) -> int:
        return len(self._entries)

    def add(
        self,
        key: int,
        tensor: torch.Tensor,
        offset: int = 0,
        global_shape: tuple[int, ...] | None = None,
    ) -> None:
        """Starts on the tensor's present values, on the current stream.

        Raises ValueError if the tensor's memory is missing or the shard does not fit.
        """
        placement = place(tensor.shape, offset, global_shape)
        tensor = tensor.detach()
        device = tensor.device
        stream = _current_stream(device)
        with self._lock:
            self._streams.add((device, stream))
            if tensor.layout is not torch.strided:
                # Coalescing would wait for the device, so a copy is read on the host later.
                self._entries.append(_Entry(key, 0, sparse=(tensor.clone(), offset, global_shape)))
                return
            if type(tensor) is torch.Tensor:
                check_storage(tensor)
            tensor, placement = as_real(tensor, placement)
            entry = _Entry(key, min(placement.global_count, BUCKETS))
            if tensor.numel():
                layout = device_scan.layout_of(tensor, placement.offset, placement.strides)
                limit = max(1, CHUNK * layout.elements // layout.cost)
                for where, at in pieces(tensor.shape, placement, limit):
                    piece = tensor[where] if where else tensor
                    if where:
                        strides = placement.strides[len(where) - 1 :]
                        layout = device_scan.layout_of(piece, at, strides)
                    self._stage(_Group(device, stream, type(piece), layout), entry, piece)
            self._entries.append(entry)

    def collect(self) -> list[tuple[int, bytes]]:
        """Waits for the devices, and returns each key with its fingerprint, in the order added.

        If an `add` raised while scanning a batch, the other members of that batch are left out.
        """
        with self._lock:
            try:
                self._scan_staged()
                for device, stream in self._streams:
                    if stream is not None and stream != (current := _current_stream(device)):
                        current.wait_stream(stream)
                self._read_results()
                return [(e.key, _finish(e)) for e in self._entries if len(e.parts) == e.pieces]
            finally:
                self._entries, self._batches, self._staged = [], {}, 0
                self._results, self._streams = [], set()

    def _stage(self, group: _Group, entry: _Entry, piece: torch.Tensor) -> None:
        layout = group.layout
        entry.pieces += 1
        alone = 2 * layout.cost > CHUNK
        values = piece.to(layout.dtype, memory_format=torch.contiguous_format, copy=not alone)
        if alone:
            self._scan(group, _Batch([entry], [values]))
            return
        batch = self._batches.get(group) or self._batches.setdefault(group, _Batch())
        batch.entries.append(entry)
        batch.tensors.append(values)
        self._staged += layout.elements
        if (len(batch.entries) + 1) * layout.cost > CHUNK:
            self._scan_group(group)
        while self._staged > STAGED:
            # The largest batch frees the most memory for its launches.
            sizes = {g: len(b.entries) * g.layout.elements for g, b in self._batches.items()}
            self._scan_group(max(sizes, key=sizes.__getitem__))

    def _scan_staged(self) -> None:
        for group in list(self._batches):
            self._scan_group(group)

    def _scan_group(self, group: _Group) -> None:
        batch = self._batches.pop(group)
        self._staged -= len(batch.entries) * group.layout.elements
        with _on_stream(group):
            self._scan(group, batch)

    def _scan(self, group: _Group, batch: _Batch) -> None:
        flat = [tensor.reshape(-1) for tensor in batch.tensors]
        values = torch.stack(flat) if len(flat) > 1 else flat[0].unsqueeze(0)
        self._results.append((group, batch.entries, device_scan.scan(values, group.layout)))

    def _read_results(self) -> None:
        # Unrelated subclasses can't be joined in one operator.
        by_source: dict[tuple[torch.device, type], list[int]] = {}
        for number, (group, _, table) in enumerate(self._results):
            by_source.setdefault((group.device, type(table)), []).append(number)
        for numbers in by_source.values():
            results = [self._results[number] for number in numbers]
            host = _to_host(torch.cat([table.reshape(-1) for _, _, table in results]))
            for group, entries, table in results:
                rows, host = host[: table.numel()].reshape(len(entries), -1), host[table.numel() :]
                lengths = [entry.length for entry in entries]
                parts = device_scan.read(rows, group.layout, lengths)
                for entry, part in zip(entries, parts, strict=True):
                    entry.parts.append((part, group.layout.elements))


def _finish(entry: _Entry) -> bytes:
    if entry.sparse is not None:
        tensor, offset, global_shape = entry.sparse
        return fingerprint_host(tensor.cpu(), offset, global_shape)
    if not entry.parts:
        return scan_entries((), 0, entry.length, np.dtype(np.float32))
    return encode(entry.parts[0][0] if len(entry.parts) == 1 else merge(entry.parts))


def _to_host(table: torch.Tensor) -> NDArray[np.int64]:
    # .cpu() would leave a wrapper subclass on the CPU as it is.
    host = torch.empty(table.shape, dtype=torch.int64, device="cpu")
    host.copy_(table)
    return host.numpy()


def _current_stream(device: torch.device) -> Any:
    """None on a device without streams."""
    module: Any = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "current_stream"):
        return None
    return module.current_stream(device)


def _on_stream(group: _Group) -> AbstractContextManager[Any]:
    if group.stream is None:
        return nullcontext()
    context: AbstractContextManager[Any] = getattr(torch, group.device.type).stream(group.stream)
    return context
