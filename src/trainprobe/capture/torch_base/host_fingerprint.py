"""Fingerprints a CPU tensor where it lies."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.numerics import plain_scan, scan
from trainprobe.numerics.placement import Placement, place

if scan.KERNELS != ("plain",):
    from trainprobe.numerics._kernel import scan as _scan

# One-byte floating dtypes join this on first use, with a table of their values.
_KINDS: dict[torch.dtype, int | bytes] = {getattr(torch, n): k for n, k in scan.KINDS.items()}
_STRIDED = torch.strided
_threads = torch.get_num_threads


def fingerprint_host(
    tensor: torch.Tensor, offset: int = 0, global_shape: tuple[int, ...] | None = None
) -> bytes:
    """Fingerprints a plain CPU tensor, or a shard whose first element has flat index `offset`.

    Raises ValueError if the tensor's memory is missing or the shard does not fit.
    """
    kind = _KINDS.get(tensor.dtype)
    if (
        kind is None
        or offset
        or global_shape is not None
        or tensor.layout is not _STRIDED
        or not tensor.is_cpu
        or tensor.is_neg()
        or scan.KERNEL == "plain"
    ):
        return fingerprint_placed(tensor, place(tensor.shape, offset, global_shape))
    return _scan(
        tensor.data_ptr(), kind, tensor.shape, tensor.stride(),
        tensor.storage_offset(), tensor.untyped_storage().nbytes(), _threads, None,
    )  # fmt: skip


def scanner_for(tensor: torch.Tensor) -> Callable[[torch.Tensor, Any], bytes] | None:
    """Fingerprints plain tensors of this one's dtype and geometry, given with their storage.

    It runs no operator. None if there is no such way.
    """
    kind, shape, strides = _KINDS.get(tensor.dtype), tuple(tensor.shape), tensor.stride()
    if kind is None or not tensor.is_cpu or scan.KERNEL == "plain":
        return None

    def scanner(tensor: torch.Tensor, storage: Any) -> bytes:
        offset, size = tensor.storage_offset(), storage.nbytes()
        return _scan(tensor.data_ptr(), kind, shape, strides, offset, size, _threads, None)

    return scanner


def check_storage(tensor: torch.Tensor) -> None:
    """Raises ValueError unless all elements of a strided tensor lie inside its storage."""
    if tensor.numel() == 0:
        return
    if tensor._is_zerotensor():
        raise ValueError("the tensor has no storage")
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        needed //= 2 if tensor.dtype is torch.quint4x2 else 4
    if tensor.untyped_storage().nbytes() < needed:
        raise ValueError(
            "the tensor's storage is smaller than its shape needs: it was freed or resized"
        )


def as_real(tensor: torch.Tensor, placement: Placement) -> tuple[torch.Tensor, Placement]:
    """The real numbers that a strided tensor stands for, as a view where that is possible."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_quantized:
        return tensor.dequantize(), placement
    if tensor.is_complex():
        return torch.view_as_real(tensor), placement.as_pairs()
    if _is_packed(tensor.dtype):
        return tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.uint16), placement
    return tensor, placement


def _is_packed(dtype: torch.dtype) -> bool:
    """Whether PyTorch only stores this dtype, and has no cast for it."""
    name = str(dtype).removeprefix("torch.")
    return dtype not in _KINDS and (
        name.startswith(("bits", "int", "uint")) or name.endswith("_x2")
    )


def fingerprint_placed(tensor: torch.Tensor, placement: Placement) -> bytes:
    """The general case of `fingerprint_host`."""
    if not tensor.is_cpu:
        raise ValueError(f"a tensor on {tensor.device} can't be read from the host")
    tensor = tensor.detach()
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout is not _STRIDED:
        return _fingerprint_sparse(tensor, placement)
    check_storage(tensor)
    tensor, placement = as_real(tensor, placement)
    if scan.KERNEL == "plain":
        return plain_scan.scan_array(_as_array(tensor), placement)
    if tensor.dtype not in _KINDS:
        if tensor.element_size() == 1:
            codes = torch.arange(256, dtype=torch.uint8, device="cpu")
            _KINDS[tensor.dtype] = codes.view(tensor.dtype).float().numpy().tobytes()
        else:
            tensor = tensor.float()
    return _scan(
        tensor.data_ptr(), _KINDS[tensor.dtype], tensor.shape, tensor.stride(),
        tensor.storage_offset(), tensor.untyped_storage().nbytes(), _threads, placement,
    )  # fmt: skip


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    import ml_dtypes  # only now: loading it can take a second

    # Not .numpy(): that forbids resizing the storage for good, and FSDP resizes it.
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in scan.KINDS and not hasattr(ml_dtypes, name):
        tensor, name = tensor.float(), "float32"
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), dtype)
    return np.asarray(_Memory(tensor)).view(dtype)


class _Memory:
    """Shows NumPy a tensor's elements as unsigned integers, and keeps the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"=u{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }


def _fingerprint_sparse(tensor: torch.Tensor, placement: Placement) -> bytes:
    check_storage(tensor._values() if tensor.is_sparse else tensor.values())
    entries = (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()
    block, placement = as_real(entries.values(), placement)
    values, coordinates = _as_array(block), _as_array(entries.indices())
    strides = np.array(placement.strides, np.int64)
    sparse_strides, dense_strides = np.split(strides, [len(coordinates)])

    def chunks() -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        for start in range(0, values.size, plain_scan.CHUNK):
            flat = np.arange(start, min(start + plain_scan.CHUNK, values.size))
            entry, *dense = where = np.unravel_index(flat, values.shape)
            index = placement.offset + sparse_strides @ coordinates[:, entry]
            for coordinate, stride in zip(dense, dense_strides, strict=True):
                index += coordinate * stride
            yield index, values[where]

    count = math.prod(tensor.shape) * (2 if tensor.is_complex() else 1)
    return plain_scan.scan_entries(chunks(), count, placement.global_count, values.dtype)
