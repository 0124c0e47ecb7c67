"""Gives each version of each tensor one value record, and fingerprints it once.

For dense tensors, `native/values.h` repeats `read`, `produced`, `allocated`, `written` and
`unrecorded`, on the same memories. It leaves all other tensors to this file.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.capture.arrivals import Arrivals
from trainprobe.capture.device.proofs import proven_fingerprints
from trainprobe.capture.journal import SAVE, Journal
from trainprobe.capture.memory import Layout, Memory, MemoryMap, Region, lay_out
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host, scanner_for
from trainprobe.capture.torch_base.unwrapping import copy_to_host, dtype_name, has_data, unwrap
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.records import NONE, Origin, Spec, Value

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided
# Device results are fetched in one copy, after this many tensors or seconds.
_PENDING_TENSORS, _PENDING_SECONDS = 16_384, 2.0
_CACHE_ENTRIES = 20_000


_Scanner = Callable[[torch.Tensor, Any], bytes]


class _Site(Struct, gc=False):
    """Where a tensor's elements lie."""

    tensor: torch.Tensor
    storage: Any
    start: int
    layout: Layout
    memory: Memory | None  # None: not seen before
    scanner: _Scanner | None = None
    form: str = ""

    @property
    def end(self) -> int:
        return self.start + self.layout.extent


def is_array(value: object) -> bool:
    if type(value) in _PLAIN:
        return True
    if isinstance(value, torch.Tensor):
        return not torch.nn.parameter.is_lazy(value)
    return isinstance(value, np.ndarray) and numpy_dtype(value.dtype.name) is not None


class ValueTracker:
    def __init__(
        self, journal: Journal, unseen: Callable[[str], None], memories: MemoryMap
    ) -> None:
        self._journal, self._unseen = journal, unseen
        self.memories = memories
        self._layouts: dict[Hashable, Layout] = {}
        self._dense: dict[Hashable, tuple[Layout, _Scanner | None]] = {}
        self._dtypes: dict[int, str] = {}  # by spec
        self.devices = proven_fingerprints()
        self._collected_at = time.monotonic()
        self.arrivals = Arrivals()

    def read(self, tensor: torch.Tensor, keep: int, afresh: bool = False) -> int:
        """The value that `tensor` holds now. `afresh` allows for writes that were not seen."""
        site = self._locate(tensor)
        memory = site.memory or self._bind(site, Origin.EXTERNAL)
        if keep and self.arrivals.waiting:
            self.arrivals.land(memory, site.start, site.end)
        region = memory.find(site.start, site.layout.order)
        if region is None:
            origin, sources, prior = memory.explain(site.start, site.layout.order, site.end)
            value = Value(site.layout.spec, b"", NONE, origin, sources, prior)
            region = self._new_region(site, memory, value)
            if origin != Origin.UNINITIALISED:
                memory.describe(region, _capacity(site))
        elif keep and region.taken and (afresh or memory.volatile or _is_shared(site)):
            region = self._look_again(site, memory, region)
        if keep == SAVE or (keep and not region.taken):
            self._keep(site, region, keep)
        if region.spec == site.layout.spec:
            return region.value
        return self._alias(site, region, Origin.REREAD)

    def produced(self, tensor: torch.Tensor, keep: int, base: torch.Tensor | None) -> int:
        """An operator's result: new memory, or a view. `base` is what its schema says it views."""
        site = self._locate(tensor)
        memory = site.memory
        if memory is None and base is not None and private.is_wrapper(site.tensor):
            # Each view of a wrapper has a storage of its own that holds nothing.
            shared = self._locate(base).memory
            memory = shared and self.memories.bind(site.storage, shared)
        if memory is None:
            memory = self._bind(site, None)
            region = self._new_region(site, memory, Value(site.layout.spec))
            memory.add_write(region)
            if keep:
                self._keep(site, region, keep)
            return region.value
        found = memory.find(site.start, site.layout.order)
        if found is not None:
            return self._alias(site, found, Origin.COMPUTED)
        origin = (
            Origin.UNINITIALISED if memory.holds_garbage(site.start, site.end) else Origin.COMPUTED
        )
        return self._new_region(site, memory, Value(site.layout.spec, origin=origin)).value

    def allocated(self, tensor: torch.Tensor) -> int:
        site = self._locate(tensor)
        value = Value(site.layout.spec, origin=Origin.UNINITIALISED)
        memory = site.memory or self._bind(site, None)
        memory.forget(Origin.UNINITIALISED)
        return self._new_region(site, memory, value).value

    def written(
        self, tensor: torch.Tensor, keep: int, overwritten: bool, garbage: bool = False
    ) -> int:
        """A write in place. Unless all is `overwritten`, garbage that was there may remain."""
        site = self._locate(tensor)
        memory = site.memory or self._bind(site, Origin.EXTERNAL)
        garbage = garbage or (not overwritten and memory.holds_garbage(site.start, site.end))
        memory.invalidate(site.start, site.start + site.layout.extent)
        memory.computed = True
        origin = Origin.UNINITIALISED if garbage else Origin.COMPUTED
        region = self._new_region(site, memory, Value(site.layout.spec, origin=origin))
        if not garbage:
            memory.describe(region, _capacity(site))
        if keep:
            self._keep(site, region, keep)
        return region.value

    def written_unseen(self, tensor: torch.Tensor, keep: int) -> int:
        """A kernel has written it, and all else in its allocation that held garbage."""
        site = self._locate(tensor)
        memory = site.memory or self._bind(site, Origin.UNRECORDED)
        if not memory.is_written:
            memory.forget(Origin.UNRECORDED)
        return self.written(tensor, keep, overwritten=True)

    def dense_layout(self, tensor: torch.Tensor) -> Layout:
        geometry = tensor.dtype, tensor.shape, tensor.stride(), tensor.device
        return self._layout(*geometry, "", tensor.element_size())

    def keep(self, tensor: torch.Tensor, region: Region, keep: int) -> None:
        self._keep(self._locate(tensor), region, keep)

    def memory_of(self, tensor: torch.Tensor) -> Memory | None:
        return self._locate(tensor).memory

    def holds_garbage(self, tensor: torch.Tensor) -> bool:
        site = self._locate(tensor)
        return site.memory is not None and site.memory.holds_garbage(site.start, site.end)

    def last_seen(self, tensor: torch.Tensor) -> int:
        """The fingerprinted value that it or its base held last, or NONE. Reads nothing."""
        region = self._last_region(self._locate(tensor))
        return NONE if region is None else region.value

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """Since it was last seen. Only on the host is the answer known at once."""
        site = self._locate(tensor)
        old = self._last_region(site) if site.scanner and not self.arrivals.waiting else None
        if not (old and site.memory and old.fingerprint):
            return False
        if (old.start, old.end, old.size) != (site.start, site.end, site.layout.size):
            return False
        now = self._fingerprint(site, None)
        if not now or now == old.fingerprint:
            return False
        if site.memory.find(site.start, site.layout.order) is old:
            return now[:8] != old.fingerprint[:8]  # the hashes
        a, b = decode(old.fingerprint), decode(now)  # of the same bytes in another order
        is_one_dtype = self._dtypes.get(old.spec) == self._dtypes.get(site.layout.spec, "")
        return is_one_dtype and (
            a.nan != b.nan or abs(a.minimum - b.minimum) > 0 or abs(a.maximum - b.maximum) > 0
        )

    def _last_region(self, site: _Site) -> Region | None:
        if site.memory is None or site.memory.holds_garbage(site.start, site.end):
            return None
        own = site.memory.find(site.start, site.layout.order)
        if own and own.taken:
            return own
        last = site.memory.last_write(site.start, site.end)
        return last if last and last.taken and last.covers(site.start, site.end) else None

    def meet_gradient(self, tensor: torch.Tensor) -> None:
        """Autograd may add a second gradient to the first in place. The sum is a new tensor all
        the same, and no unseen write to an old one."""
        site = self._locate(tensor)
        memory, version = site.memory, private.version(site.tensor)
        if memory is None or memory.gradient_version not in (NONE, version):
            memory = self._bind(site, Origin.EXTERNAL)
        memory.gradient_version = version

    def replaced(self, tensor: torch.Tensor) -> None:
        """Its contents now come from outside."""
        self._bind(self._locate(tensor), Origin.EXTERNAL)

    def note_override(self, own: torch.Tensor, override: torch.Tensor, keep: int) -> None:
        """`override` comes from outside and takes the place of `own`, which becomes its source."""
        source, site = self.read(own, keep), self._locate(override)
        memory = self._bind(site, Origin.EXTERNAL)
        value = Value(site.layout.spec, origin=Origin.EXTERNAL, sources=(source,))
        memory.describe(self._new_region(site, memory, value), _capacity(site))

    def offer(self, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        """Hold copies of a call's tensors until the step ends, if the supervisor wants them."""
        supervision = self._journal.supervision
        if supervision is None:
            return
        outputs, sources = self._regions(results), self._regions(inputs)
        known, step = [region.fingerprint for _, region in sources], self._journal.step
        if any(supervision.supervisor.is_notable(step, r.fingerprint, known) for _, r in outputs):
            for site, region in (*outputs, *sources):
                fits = site.tensor.numel() * site.tensor.element_size() <= supervision.room
                if fits and not region.saved and region.value not in supervision.held:
                    if (array := self._attempt(site, copy_to_host)) is not None:
                        supervision.hold(region.value, array)

    def _regions(self, tensors: Sequence[torch.Tensor]) -> list[tuple[_Site, Region]]:
        """Of those that have been fingerprinted as they are now."""
        found = []
        for site in map(self._locate, tensors):
            region = site.memory and site.memory.find(site.start, site.layout.order)
            if region and region.taken and has_data(site.form):
                found.append((site, region))
        return found

    def distrust(self, tensor: torch.Tensor) -> None:
        """Fingerprint this memory at every read."""
        if memory := self._locate(tensor).memory:
            memory.volatile = True

    def unrecorded(self, tensor: torch.Tensor, in_place: bool) -> None:
        """The result of a call that is not selected."""
        site = self._locate(tensor)
        memory = site.memory
        if memory is None:
            self._bind(site, Origin.UNRECORDED)
        elif in_place:
            memory.forget(Origin.UNRECORDED)

    def array(self, array: NDArray[Any], keep: int) -> int:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        layout = self._layout(array.dtype.name, array.shape, strides, "cpu", "numpy", 1)
        fingerprint = fingerprint_array(array) if keep else b""
        value = self._journal.add_value(Value(layout.spec, fingerprint, origin=Origin.EXTERNAL))
        if keep == SAVE and self._journal.has_room(array.nbytes):
            self._journal.add_tensor(value, np.array(array, array.dtype.name, order="C"))
        return value

    def collect_if_due(self) -> None:
        overdue = time.monotonic() - self._collected_at > _PENDING_SECONDS
        if overdue or len(self.devices) >= _PENDING_TENSORS:
            self.collect()

    def collect(self) -> None:
        """Fetch the fingerprints that wait on devices."""
        if pending := len(self.devices):
            with private.unobserved():
                arrived = self.devices.collect()
            for value, fingerprint in arrived:
                self._journal.add_fingerprint(value, fingerprint)
            if len(arrived) < pending:
                self._unseen("some fingerprints were lost on their device")
        self._collected_at = time.monotonic()

    def _locate(self, tensor: torch.Tensor) -> _Site:
        key = None
        if type(tensor) in _PLAIN:
            try:
                storage = tensor.untyped_storage()
                key = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device
            except RuntimeError:  # sparse, nested or transformed: rarer than asking is costly
                pass
            else:
                if tensor.is_neg() or private.is_functorch_wrapper(tensor):
                    key = None
                elif known := self._dense.get(key):
                    layout, scanner = known
                    start: Any = tensor.storage_offset() * layout.itemsize
                    return _Site(tensor, storage, start, layout, self._memory(storage), scanner)
        with private.unobserved():
            site = self._locate_unusual(tensor)
            if key is not None and not site.form and not tensor.is_complex():
                site.scanner = scanner_for(tensor)
                self._dense[key] = site.layout, site.scanner
        return site

    def _locate_unusual(self, tensor: torch.Tensor) -> _Site:
        placement = distributed.placement_text(tensor) if distributed.is_distributed(tensor) else ""
        tensor, form = unwrap(tensor)
        if not has_data(form) or tensor.layout is not _STRIDED:
            # A symbolic length must not be asked for its value: that would fix it.
            shape = tuple(length if isinstance(length, int) else 0 for length in tensor.shape)
            layout = self._layout(tensor.dtype, shape, (0,) * len(shape), tensor.device, form, 1)
            return _Site(tensor, tensor, 0, layout, self._memory(tensor), None, form)
        form = form or ("conjugate" if tensor.is_conj() else "negated" if tensor.is_neg() else "")
        size, storage = tensor.element_size(), tensor.untyped_storage()
        layout = self._layout(
            tensor.dtype, tensor.shape, tensor.stride(), tensor.device, form, size, placement
        )
        start = int(tensor.storage_offset()) * size
        return _Site(tensor, storage, start, layout, self._memory(storage), None, form)

    def _layout(
        self,
        dtype: Any,
        shape: Any,
        strides: Any,
        device: Any,
        form: str,
        itemsize: int,
        placement: str = "",
    ) -> Layout:
        key = dtype, shape, strides, device, form, placement
        if key not in self._layouts:
            if len(self._layouts) >= _CACHE_ENTRIES:
                self._layouts.clear()
                self._dense.clear()
                self._dtypes.clear()
            spec = Spec(
                dtype_name(dtype), tuple(shape), tuple(strides), str(device), form, placement
            )
            element = spec.dtype, form in ("conjugate", "negated")
            index = self._journal.add_spec(spec)
            self._dtypes[index] = spec.dtype
            self._layouts[key] = lay_out(index, spec.shape, spec.strides, itemsize, element)
        return self._layouts[key]

    def _memory(self, storage: object) -> Memory | None:
        return self.memories.find(storage, self._journal.step)

    def _bind(self, site: _Site, background: Origin | None) -> Memory:
        volatile = site.storage is site.tensor  # a sparse tensor's parts change unseen
        computed = background is None or background != Origin.EXTERNAL
        memory = self.memories.new(self._journal.step, background, computed, volatile)
        return self.memories.bind(site.storage, memory)

    def _new_region(self, site: _Site, memory: Memory, value: Value) -> Region:
        return memory.add_region(self._journal.add_value(value), site.start, site.layout)

    def _alias(self, site: _Site, region: Region, origin: Origin) -> int:
        spec = site.layout.spec
        if spec == region.spec:
            return region.value
        if region.alias(spec) == NONE:
            sources = () if origin == Origin.COMPUTED else (region.value,)
            value = Value(spec, b"", region.value, origin, sources)
            region.add_alias(spec, self._journal.add_value(value))
        return region.alias(spec)

    def _look_again(self, site: _Site, memory: Memory, old: Region) -> Region:
        fingerprint = self._fingerprint(site, None)
        if fingerprint == old.fingerprint and (fingerprint or site.tensor.is_cpu):
            return old
        memory.invalidate(old.start, old.end)
        value = Value(site.layout.spec, fingerprint, origin=Origin.REFRESHED, sources=(old.value,))
        region = self._new_region(site, memory, value)
        region.fingerprint, region.taken = fingerprint, bool(fingerprint)
        if not memory.holds_garbage(site.start, site.end):
            memory.describe(region, _capacity(site))
        return region

    def _keep(self, site: _Site, region: Region, keep: int) -> None:
        if not region.taken:
            region.taken = True
            region.fingerprint = self._fingerprint(site, region.value)
            if region.fingerprint:
                self._journal.add_fingerprint(region.value, region.fingerprint)
        if keep == SAVE and not region.saved and has_data(site.form):
            region.saved = True
            if self._journal.has_room(site.tensor.numel() * site.tensor.element_size()):
                array = self._attempt(site, copy_to_host)
                if array is not None:
                    self._journal.add_tensor(region.value, array)

    def _fingerprint(self, site: _Site, value: int | None) -> bytes:
        """Empty if there is none, or if it will arrive from a device under the name `value`."""
        tensor = site.tensor
        if site.scanner is not None:
            try:
                return site.scanner(tensor, site.storage)
            except ValueError:  # the storage has been freed, as sharded training does
                return b""
        if not has_data(site.form):
            return b""
        if tensor.is_cpu and not private.is_wrapper(tensor):
            return self._attempt(site, fingerprint_host) or b""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._unseen("values inside a CUDA graph are not seen")
        elif value is not None:
            self._attempt(site, lambda tensor: self.devices.add(value, tensor))
            self.collect_if_due()
        return b""

    def _attempt(self, site: _Site, action: Callable[[torch.Tensor], Any]) -> Any:
        """One tensor that cannot be read is no reason to stop recording the others."""
        tensor = site.tensor
        try:
            with private.unobserved():
                freed = site.storage is not tensor and site.storage.nbytes() == 0 < tensor.numel()
                return None if freed and not private.is_wrapper(tensor) else action(tensor)
        except Exception as error:
            pass_on_if_from_handler(error)
            kind = f"{site.form or type(tensor).__name__}, {dtype_name(tensor.dtype)}"
            self._unseen(f"some tensors ({kind}) could not be read: {type(error).__name__}")
            return None


def _capacity(site: _Site) -> int:
    return site.layout.size if site.storage is site.tensor else int(site.storage.nbytes())


def _is_shared(site: _Site) -> bool:
    """Memory that NumPy or another process can write is the kind that cannot be resized."""
    return site.storage is not site.tensor and not site.storage.resizable() and site.tensor.is_cpu
