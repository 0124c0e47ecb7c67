"""Fingerprints tensors on their device, without waiting for it.

The fused kernel takes what it can, in one launch. The rest takes some seventy plain operators, and
launching them costs more than running them. So a small tensor is only copied, and copies of one
size are later scanned as a batch. What neither path may take is copied to the host at once.
"""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from msgspec import Struct, field
from numpy.typing import NDArray

from trainprobe.capture.device import cuda_scans, fused_launch, fused_layout, scan
from trainprobe.capture.device.cuda_driver import ELEMENTS
from trainprobe.capture.device.cuda_scans import CUDA, CudaScans
from trainprobe.capture.device.fused_layout import Plan
from trainprobe.capture.device.streams import (
    current_stream,
    is_capturing,
    on_host,
    on_stream,
    to_host,
)
from trainprobe.capture.torch_base.host_fingerprint import (
    as_real,
    check_storage,
    fingerprint_host,
    fingerprint_placed,
)
from trainprobe.capture.torch_base.unwrapping import dtype_name
from trainprobe.numerics.fingerprint import BUCKETS, Fingerprint, decode, encode, merge
from trainprobe.numerics.placement import Placement, pieces, place
from trainprobe.numerics.plain_scan import scan_entries
from trainprobe.schema.errors import warn

# Elements scanned at a time. Their temporaries take about 50 bytes each, and there are enough of
# them for a fast GPU to spend as long on an operator as the host spends launching it.
CHUNK = 1 << 22
# Elements that may wait in copies, over all sizes: 64 MB of float32.
STAGED = 1 << 24

TRITON, OPERATORS = "triton", "operators"  # with CUDA, the paths on a device

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CACHED_ROUTES = 20_000
# Of row keys, at 32 bytes each. A device allocates no less than some 100 of them take.
_KEPT_ROWS, _LEAST_ROWS = 1 << 20, 100

_Route = tuple[fused_launch.Launcher, Plan]


class Guard(Protocol):
    def allows(self, path: str, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the path may run."""

    def failed(self, device: torch.device, error: Exception) -> None:
        """The device has raised, and the host has done the work instead."""


class _Entry(Struct):
    key: int
    length: int  # of its sketch
    fingerprint: bytes = b""  # from the fused kernel, or the host
    pieces: int = 0
    parts: list[tuple[Fingerprint, int]] = field(default_factory=list)
    sparse: tuple[torch.Tensor, int, tuple[int, ...] | None] | None = None


class _Group(NamedTuple):
    """What the members of a batch share."""

    device: torch.device
    stream: Any
    subclass: type
    layout: scan.Layout


class _Batch(Struct):
    entries: list[_Entry] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)


class DeviceFingerprints:
    """Fingerprints in the making, which reach the host together.

    Without a guard, every path is used untried and its errors pass: that is for trials. Inside a
    training, use `device_proofs.proven_fingerprints`.
    """

    def __init__(self, fused: bool = True, guard: Guard | None = None) -> None:
        # Backward runs on a thread per device.
        self._lock = threading.RLock()
        self._fused, self._guard = fused, guard
        self._routes: dict[Hashable, _Route | None] = {}
        self._keys: dict[_Group, scan.RowKeys] = {}
        self._kept_rows = 0
        self.cuda: CudaScans | None = None  # the native recorder adds to it directly
        self._forget()

    def _forget(self) -> None:
        self._entries: list[_Entry] = []
        self._batches: dict[_Group, _Batch] = {}
        self._staged = 0
        self._lanes: dict[tuple[fused_launch.Launcher, int], fused_launch.Lane] = {}
        # Tables on devices, each with the function that reads its copy into the entries.
        self._results: list[tuple[torch.Tensor, Callable[[NDArray[np.int64]], None]]] = []
        self._streams: set[tuple[torch.device, Any]] = set()

    def __len__(self) -> int:
        return len(self._entries) + (len(self.cuda) if self.cuda is not None else 0)

    def cuda_route(
        self, tensor: torch.Tensor, offset: int = 0, global_shape: tuple[int, ...] | None = None
    ) -> Any:
        """None if the CUDA kernel may not read it."""
        if self.cuda is None or not cuda_scans.is_tried(tensor.device):
            return None
        if dtype_name(tensor.dtype) not in ELEMENTS or not self._allows(CUDA, tensor):
            return None
        return self.cuda.route(tensor, offset, global_shape)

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
        if is_capturing(tensor.device):
            # Each replay of the graph would write to our memory, whoever owns it by then.
            return
        with self._lock:
            try:
                self._add(key, tensor, offset, global_shape)
            except Exception as error:
                if self._guard is None:
                    raise
                # If the fault lies with the tensor, this raises too, and the device is not blamed.
                self._add_on_host(key, tensor.detach(), place(tensor.shape, offset, global_shape))
                self._guard.failed(tensor.device, error)

    def _add(
        self, key: int, tensor: torch.Tensor, offset: int, global_shape: tuple[int, ...] | None
    ) -> None:
        if type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_neg():
            if self.cuda is not None and (route := self.cuda_route(tensor, offset, global_shape)):
                if self.cuda.lanes.add(key, tensor, route):
                    self.cuda.lanes.launch()
                    return
            known = tensor.device, tensor.dtype, tensor.shape, tensor.stride(), offset, global_shape
            try:
                route = self._routes[known]
            except KeyError:
                if len(self._routes) >= _CACHED_ROUTES:
                    self._routes.clear()
                route = self._route(tensor, place(tensor.shape, offset, global_shape))
                self._routes[known] = route
            if route and self._launch(key, tensor, *route):
                return
        self._add_unusual(key, tensor.detach(), offset, global_shape)

    def collect(self) -> list[tuple[int, bytes]]:
        """Waits for the devices, and returns each key with its fingerprint: in the order added,
        but for those of the CUDA kernel, which come last.

        Tensors added during the capture of a graph are left out, and so is everything if one is
        being captured now. So are those that a failed launch was to serve together.
        """
        return self._collect_own() + self._collect_cuda()

    def _collect_cuda(self) -> list[tuple[int, bytes]]:
        if self.cuda is None or not len(self.cuda):
            return []
        found = self.cuda.collect()
        if self.cuda.failure:
            warn(cuda_scans.not_used("cuda", str(self.cuda.failure)))
        return found

    def _collect_own(self) -> list[tuple[int, bytes]]:
        with self._lock:
            try:
                if any(is_capturing(device) for device, _ in self._streams):
                    warn("some fingerprints were dropped: they cannot be read during graph capture")
                    return []
                self._scan_staged()
                for device, stream in self._streams:
                    if stream is not None and stream != (current := current_stream(device)):
                        current.wait_stream(stream)
                self._read_results()
                finished = [e for e in self._entries if e.fingerprint or len(e.parts) == e.pieces]
                return [(e.key, e.fingerprint or _finish(e)) for e in finished]
            finally:
                self._forget()

    def _route(self, tensor: torch.Tensor, placement: Placement) -> _Route | None:
        launcher = fused_launch.launcher_for(tensor.device) if self._fused else None
        if launcher is None or (name := fused_launch.covered_name(tensor.dtype)) is None:
            return None
        plan = fused_layout.plan_for(name, tensor.shape, tensor.stride(), placement)
        return (launcher, plan) if plan and self._allows(TRITON, tensor) else None

    def _allows(self, path: str, tensor: torch.Tensor) -> bool:
        return self._guard is None or self._guard.allows(path, tensor.device, tensor.dtype)

    def _launch(
        self, key: int, tensor: torch.Tensor, launcher: fused_launch.Launcher, plan: Plan
    ) -> bool:
        """Whether the fused kernel took it."""
        if launcher.failure or not (address := _address(tensor, plan)):
            return False
        entry = _Entry(key, plan.length, pieces=1)
        try:
            if launcher.is_npu and fused_launch.is_in_blocks(tensor):
                return False
            variant = launcher.variant(plan.dtype)
            where = launcher, launcher.stream_handle()
            if (lane := self._lanes.get(where)) is None:
                lane = fused_launch.Lane(launcher, fused_launch.SCRATCH)
                self._streams.add((launcher.device, lane.stream))
                self._lanes[where] = lane
            if not lane.has_room(plan):
                self._gather(lane)
            lane.scan(entry, variant, plan, address)
        except torch.OutOfMemoryError:
            raise  # it passes, and the plain operators would need far more
        except Exception as error:
            launcher.give_up(error)
            return False
        self._entries.append(entry)
        return True

    def _gather(self, lane: fused_launch.Lane) -> None:
        if lane.scans:
            table, scans = lane.gather()
            self._results.append((table, partial(_read_fused, scans)))

    def _add_unusual(
        self, key: int, given: torch.Tensor, offset: int, global_shape: tuple[int, ...] | None
    ) -> None:
        placement = place(given.shape, offset, global_shape)
        device = given.device
        stream = current_stream(device)
        self._streams.add((device, stream))
        if given.layout is not torch.strided:
            # Coalescing would wait for the device, so a copy is read on the host later.
            self._entries.append(_Entry(key, 0, sparse=(given.clone(), offset, global_shape)))
            return
        if type(given) is torch.Tensor:
            check_storage(given)
        if self._guard and (given.is_conj() or given.is_neg() or given.is_quantized):
            # Their values would be resolved by operators that have not been tried.
            self._add_on_host(key, given, placement)
            return
        tensor, placement = as_real(given, placement)
        route = type(tensor) is torch.Tensor and self._route(tensor, placement)
        if route and self._launch(key, tensor, *route):
            return
        if tensor.numel() and not self._allows(OPERATORS, tensor):
            self._add_on_host(key, tensor, placement)
            return
        entry = _Entry(key, min(placement.global_count, BUCKETS))
        if tensor.numel():
            layout = scan.layout_of(tensor, placement.offset, placement.strides)
            limit = max(1, CHUNK * layout.elements // layout.cost)
            for where, at in pieces(tensor.shape, placement, limit):
                piece = tensor[where] if where else tensor
                if where:
                    layout = scan.layout_of(piece, at, placement.strides[len(where) - 1 :])
                self._stage(_Group(device, stream, type(piece), layout), entry, piece)
        self._entries.append(entry)

    def _add_on_host(self, key: int, tensor: torch.Tensor, placement: Placement) -> None:
        """In pieces, because the host may have less free memory than the device."""
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
            check_storage(tensor)
        if tensor.layout is not torch.strided or tensor.numel() <= STAGED:
            self._entries.append(_Entry(key, 0, fingerprint_placed(on_host(tensor), placement)))
            return
        parts = []
        for where, at in pieces(tensor.shape, placement, STAGED):
            piece = on_host(tensor[where])
            own = Placement(at, placement.strides[len(where) - 1 :], placement.global_count)
            count = piece.numel() * (2 if piece.is_complex() else 1)
            parts.append((decode(fingerprint_placed(piece, own)), count))
        self._entries.append(_Entry(key, 0, encode(merge(parts))))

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
        for lane in self._lanes.values():
            try:
                self._gather(lane)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                lane.launcher.give_up(error)

    def _scan_group(self, group: _Group) -> None:
        batch = self._batches.pop(group)
        self._staged -= len(batch.entries) * group.layout.elements
        with on_stream(group.device, group.stream):
            self._scan(group, batch)

    def _scan(self, group: _Group, batch: _Batch) -> None:
        try:
            table = _scan_batch(batch.tensors, group.layout, self._row_keys(group, batch))
        except Exception as error:
            if self._guard is None:
                raise
            tensors = [on_host(tensor) for tensor in batch.tensors]
            table = _scan_batch(tensors, group.layout, scan.row_keys(tensors[0], group.layout))
            self._guard.failed(group.device, error)
        self._results.append((table, partial(_read_batch, batch.entries, group.layout)))

    def _row_keys(self, group: _Group, batch: _Batch) -> scan.RowKeys:
        if (keys := self._keys.get(group)) is None:
            keys = scan.row_keys(batch.tensors[0], group.layout)
            self._kept_rows += (rows := max(len(keys.weights), _LEAST_ROWS))
            if self._kept_rows > _KEPT_ROWS:
                self._keys, self._kept_rows = {}, rows
            self._keys[group] = keys
        return keys

    def _read_results(self) -> None:
        # Unrelated subclasses can't be joined in one operator.
        by_source: dict[tuple[torch.device, type], list[int]] = {}
        for number, (table, _) in enumerate(self._results):
            by_source.setdefault((table.device, type(table)), []).append(number)
        for numbers in by_source.values():
            results = [self._results[number] for number in numbers]
            host = to_host(torch.cat([table.reshape(-1) for table, _ in results]))
            for table, read in results:
                read(host[: table.numel()])
                host = host[table.numel() :]


def _scan_batch(
    tensors: list[torch.Tensor], layout: scan.Layout, keys: scan.RowKeys
) -> torch.Tensor:
    flat = [tensor.reshape(-1) for tensor in tensors]
    return scan.scan(torch.stack(flat) if len(flat) > 1 else flat[0].unsqueeze(0), layout, keys)


def _address(tensor: torch.Tensor, plan: Plan) -> int:
    """0 unless all elements lie in real memory: a stray read would end the whole training."""
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        base, room = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # a transform's wrapper
        return 0
    size = tensor.element_size()
    fits = base and base <= address <= base + room - plan.reach * size
    return address if fits and address % size == 0 else 0


def _read_fused(scans: list[fused_launch.Scan], words: NDArray[np.int64]) -> None:
    for entry, fingerprint in fused_launch.read(scans, words):
        entry.fingerprint = fingerprint


def _read_batch(entries: list[_Entry], layout: scan.Layout, words: NDArray[np.int64]) -> None:
    lengths = [entry.length for entry in entries]
    parts = scan.read(words.reshape(len(entries), -1), layout, lengths)
    for entry, part in zip(entries, parts, strict=True):
        entry.parts.append((part, layout.elements))


def _finish(entry: _Entry) -> bytes:
    if entry.sparse is not None:
        tensor, offset, global_shape = entry.sparse
        return fingerprint_host(tensor.cpu(), offset, global_shape)
    if not entry.parts:
        return scan_entries((), 0, entry.length, np.dtype(np.float32))
    return encode(entry.parts[0][0] if len(entry.parts) == 1 else merge(entry.parts))
