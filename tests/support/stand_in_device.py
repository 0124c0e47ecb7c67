"""A pure-Python stand-in for a third-party PyTorch device named "npu".

Importing it changes PyTorch for good, so only a subprocess may import it.
"""

import os
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("npu")
DEV = torch.device("npu", 0)


@dataclass
class Traffic:
    """What would make the host wait on a real device, and what such a device may lack."""

    host_copies: int = 0  # tensors copied to the host
    host_reads: int = 0  # results that depend on values: item(), nonzero() and their like
    uploads: int = 0  # tensors copied from the host
    float64_results: int = 0
    operators: int = 0  # not counting views

    def reset(self) -> None:
        self.__init__()


TRAFFIC = Traffic()
KERNELS = {}  # operator: the function that this device computes it with, instead of the CPU's
CHECKS = []  # each is given an operator and its arguments, and raises if the device refuses them
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Dev(torch.Tensor):
    """Reports npu:0 and computes on a CPU tensor, `host`."""

    @staticmethod
    def __new__(cls, host):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=DEV,
        )
        wrapper.host = host
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Dev({self.host})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, owners = dict(kwargs or {}), {}
        to_host = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")

        def unwrap(value):
            if not isinstance(value, torch.Tensor):
                return value
            host = value.host if isinstance(value, Dev) else value
            owners[id(host)] = value
            return host

        def wrap(value):
            if not isinstance(value, torch.Tensor) or to_host:
                return value
            if id(value) not in owners:
                return _aliased(Dev(value), owners.values())
            if (owner := owners[id(value)]).shape != value.shape:  # `eye` resizes its `out`
                owner.data = Dev(value)
            return owner

        for check in CHECKS:
            check(func, args)
        kernel = KERNELS.get(func, func)
        result = tree_map(wrap, kernel(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))
        _count(func, args, result, to_host)
        return result


def _aliased(result, inputs):
    """A view has its base's storage, as on a real device."""
    for base in inputs:
        if isinstance(base, Dev) and base.host.untyped_storage() is result.host.untyped_storage():
            torch._functionalize_unsafe_set(result, base)
    return result


def _count(func, args, result, to_host):
    if func is torch.ops.aten.copy_.default:
        TRAFFIC.host_copies += not isinstance(args[0], Dev)
        TRAFFIC.uploads += not isinstance(args[1], Dev)
    TRAFFIC.host_copies += to_host
    TRAFFIC.host_reads += _reads_values(func, args)
    TRAFFIC.operators += not func.is_view
    TRAFFIC.float64_results += any(
        isinstance(leaf, Dev) and leaf.dtype is torch.float64 for leaf in tree_leaves(result)
    )


def _reads_values(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return not _READS.isdisjoint(func.tags)


def _empty(size, dtype=None, **_):
    return Dev(torch.empty(size, dtype=dtype, device="cpu"))


def _empty_strided(size, stride, dtype=None, **_):
    return Dev(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("empty_strided", _empty_strided, "PrivateUse1")


def garbage(*shape, dtype=torch.float32):
    """What a block of a device's allocator may hold, NaN included."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer(bytearray(os.urandom(size)), dtype=dtype).view(shape)


def skip_trials():
    """Trusts the fingerprints here. Their trials take seconds, and have tests of their own."""
    from trainprobe.capture.device import child, proofs

    passed = child.Result(child.Status.PASSED)
    proofs.run_trials = lambda request: dict.fromkeys(request.dtypes, passed)
