"""Gives each version of each tensor one value record.

MindSpore hands out new Python objects for one tensor, reuses addresses, and copies and writes
where no mode sees it. So a tensor is known by its address together with its contents, and is
fingerprinted at every read.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.capture.journal import MENTION, SAVE, Journal
from trainprobe.capture.mindspore import elements
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.records import NONE, Origin, Spec, Value

_CACHE_ENTRIES = 20_000


class Source(Struct, gc=False):
    """The forward call that made a tensor, for its backward calls to refer to."""

    step: int
    module: int
    place: int
    in_window: bool
    kernel: str = ""
    call: int = NONE
    values: dict[str, int] = {}  # its inputs and results, by name
    is_compiled: bool = False


class _Layout(Struct, gc=False):
    index: int
    spec: Spec
    dtype: np.dtype[Any] | None
    size: int
    is_dense: bool


class _Site(Struct, gc=False):
    tensor: Any
    layout: _Layout
    address: int
    storage: int  # the address at which its allocation starts
    array: NDArray[Any] | None = None

    @property
    def key(self) -> tuple[int, int]:
        return self.address, self.layout.index


class Seen(Struct, eq=False, gc=False):
    """The contents of a tensor when it was last looked at."""

    value: int  # NONE: computed by a call that is not selected, and not yet read by one that is
    layout: _Layout
    fingerprint: bytes
    source: Source | None = None
    computed: bool = False
    is_garbage: bool = False
    kept: int = MENTION
    writes: tuple[int, ...] = ()  # into parts of it, since


class ValueTracker:
    def __init__(self, journal: Journal, unseen: Callable[[str], None], looks: bool) -> None:
        """Unless it `looks`, addresses are all that it goes by."""
        self._journal, self._unseen, self._looks = journal, unseen, looks
        self._layouts: dict[Hashable, _Layout] = {}
        self._places: dict[Hashable, Seen] = {}
        self._earlier: dict[Hashable, Seen] = {}
        self._contents: dict[Hashable, Seen] = {}
        self._wholes: dict[int, Seen] = {}  # by storage
        self._step = journal.step
        self._has_skipped = False

    def read(self, tensor: Any, keep: int, unknown: Origin = Origin.EXTERNAL) -> Seen:
        """What `tensor` holds now. `unknown` is its origin if nothing explains it."""
        site = self._locate(tensor)
        fingerprint, seen = self._fingerprint(site), self._places.get(site.key)
        if seen is None or seen.value == NONE or seen.fingerprint != fingerprint:
            seen = self._explain(site, fingerprint, seen, unknown)
        if keep > seen.kept:
            self._keep(site, seen, keep)
        return seen

    def state(self, tensor: Any, keep: int) -> Seen:
        """A weight or buffer. It keeps its identity, though an update may move it."""
        site = self._locate(tensor)
        fingerprint, seen = self._fingerprint(site), self._places.get(site.key)
        if seen is None or seen.value == NONE or seen.fingerprint != fingerprint:
            if before := self._places.get(id(tensor)):
                origin = Origin.REREAD if before.writes else Origin.REFRESHED
                seen = self._add(site, fingerprint, origin, (before.value, *before.writes))
            else:
                seen = self._carried(site, fingerprint, self._earlier.get(id(tensor)))
        self._places[id(tensor)] = seen
        self._keep(site, seen, keep)
        return seen

    def produced(self, tensor: Any, keep: int, source: Source, base: Seen | None = None) -> Seen:
        """A call's result: new memory, or a view of `base`, which is kept when it is read."""
        site = self._locate(tensor)
        whole = self._wholes.get(site.storage) if base else None
        if base and base is whole and site.layout.is_dense and site.layout.size == base.layout.size:
            fingerprint = base.fingerprint
        else:
            fingerprint = self._fingerprint(site)
        is_garbage = bool(base and base.is_garbage)
        origin = Origin.UNINITIALISED if is_garbage else Origin.COMPUTED
        seen = self._add(site, fingerprint, origin, source=source)
        if whole and whole.layout.size > site.layout.size:
            self._wholes[site.storage] = whole
        self._contents[fingerprint, site.layout.dtype, site.layout.size] = seen
        if not base:
            self._keep(site, seen, keep)
        return seen

    def written(self, tensor: Any, keep: int, source: Source, is_garbage: bool) -> Seen:
        site = self._locate(tensor)
        whole = self._wholes.get(site.storage)
        origin = Origin.UNINITIALISED if is_garbage else Origin.COMPUTED
        seen = self._add(site, self._fingerprint(site), origin, source=source)
        if whole and whole.layout.size >= site.layout.size:
            whole.writes = (*whole.writes[-511:], seen.value)
            if whole.layout.size > site.layout.size:
                self._wholes[site.storage] = whole
        self._keep(site, seen, keep)
        return seen

    def allocated(self, tensor: Any) -> Seen:
        site = self._locate(tensor)
        return self._add(site, self._fingerprint(site), Origin.UNINITIALISED)

    def unrecorded(self, tensor: Any, source: Source) -> None:
        """The result of a call that is not selected, or of compiled code."""
        site = self._locate(tensor)
        self._places[site.key] = Seen(NONE, site.layout, b"", source, computed=True)
        self._has_skipped |= not source.is_compiled

    def source_of(self, tensor: Any) -> Source | None:
        """Without reading it."""
        seen = self._places.get(self._locate(tensor).key)
        return seen.source if seen else None

    def is_known(self, tensor: Any) -> bool:
        site = self._locate(tensor)
        fingerprint, seen = self._fingerprint(site), self._places.get(site.key)
        if seen and (seen.value == NONE or seen.fingerprint == fingerprint):
            return True
        return self._original(site, fingerprint) is not None

    def array(self, array: NDArray[Any], keep: int, origin: Origin = Origin.EXTERNAL) -> int:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        form = "numpy" if origin == Origin.EXTERNAL else ""
        layout = self._layout(array.dtype.name, array.shape, strides, "cpu", form)
        fingerprint = fingerprint_array(array) if keep else b""
        value = self._journal.add_value(Value(layout.index, fingerprint, origin=origin))
        if keep == SAVE and self._journal.has_room(array.nbytes):
            self._journal.add_tensor(value, np.array(array, array.dtype.name, order="C"))
        return value

    def offer(self, results: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Hold copies of a call's tensors until the step ends, if the supervisor wants them."""
        supervision = self._journal.supervision
        if supervision is None:
            return
        outputs, sources = self._kept(results), self._kept(inputs)
        known, step = [seen.fingerprint for _, seen in sources], self._journal.step
        if any(supervision.supervisor.is_notable(step, s.fingerprint, known) for _, s in outputs):
            for site, seen in (*outputs, *sources):
                if seen.kept != SAVE and seen.value not in supervision.held:
                    array = self._elements(site)
                    if array is not None and array.nbytes <= supervision.room:
                        supervision.hold(seen.value, np.array(array, order="C"))

    def next_step(self) -> None:
        """Values are numbered by step, so a new one starts by knowing none."""
        if self._step != self._journal.step:
            self._earlier = self._places if self._journal.step == self._step + 1 else {}
            self._step, self._has_skipped = self._journal.step, False
            self._places, self._contents, self._wholes = {}, {}, {}

    def _kept(self, tensors: Sequence[Any]) -> list[tuple[_Site, Seen]]:
        found = ((site, self._places.get(site.key)) for site in map(self._locate, tensors))
        return [(site, seen) for site, seen in found if seen and seen.kept]

    def _explain(self, site: _Site, fingerprint: bytes, old: Seen | None, unknown: Origin) -> Seen:
        if old and old.value == NONE:
            return self._add(site, fingerprint, Origin.UNRECORDED, source=old.source)
        if old and old.writes:
            origin = Origin.UNINITIALISED if old.is_garbage else Origin.REREAD
            return self._add(site, fingerprint, origin, (old.value, *old.writes), old.source)
        earlier = self._earlier.get(site.key)
        if earlier and not old and (earlier.fingerprint == fingerprint or earlier.value == NONE):
            return self._carried(site, fingerprint, earlier)
        if original := self._original(site, fingerprint):
            return self._add(site, fingerprint, Origin.REREAD, (original.value,), original.source)
        if whole := self._whole_of(site):
            origin = Origin.UNINITIALISED if whole.is_garbage else Origin.REREAD
            seen = self._add(site, fingerprint, origin, (whole.value, *whole.writes))
            self._wholes[site.storage] = whole
            return seen
        if self._has_skipped and site.layout.size > 1 and self._journal.call_count:
            unknown = Origin.UNRECORDED  # perhaps a copy of what an unselected call has made
        return self._add(site, fingerprint, unknown if site.layout.size > 1 else Origin.EXTERNAL)

    def _original(self, site: _Site, fingerprint: bytes) -> Seen | None:
        """Kernels make contiguous copies of views unseen. Equal scalars may be chance."""
        found = self._contents.get((fingerprint, site.layout.dtype, site.layout.size))
        return found if fingerprint and site.layout.size > 1 else None

    def _whole_of(self, site: _Site) -> Seen | None:
        """What this is an unseen view of, as indexing makes them."""
        whole = self._wholes.get(site.storage)
        if whole is None or whole.layout.dtype != site.layout.dtype or whole.layout.dtype is None:
            return None
        dtype, size = whole.layout.dtype, whole.layout.size
        if site.tensor.untyped_storage().nbytes() != size * dtype.itemsize:
            return None
        if self._looks and not whole.writes and site.layout.spec.device == "cpu":
            present = fingerprint_array(elements.in_place(site.storage, dtype, (size,), (1,)))
            return whole if present == whole.fingerprint else None  # or the address was reused
        return whole if size > site.layout.size or not site.layout.is_dense else None

    def _carried(self, site: _Site, fingerprint: bytes, earlier: Seen | None) -> Seen:
        origin = Origin.CARRIED if earlier and earlier.computed else Origin.EXTERNAL
        return self._add(site, fingerprint, origin, prior=earlier.value if earlier else NONE)

    def _add(
        self,
        site: _Site,
        fingerprint: bytes,
        origin: Origin,
        sources: tuple[int, ...] = (),
        source: Source | None = None,
        prior: int = NONE,
    ) -> Seen:
        layout = site.layout
        value = self._journal.add_value(Value(layout.index, b"", NONE, origin, sources, prior))
        computed, is_garbage = origin != Origin.EXTERNAL, origin == Origin.UNINITIALISED
        seen = self._places[site.key] = Seen(value, layout, fingerprint, source, computed)
        seen.is_garbage = is_garbage
        if layout.is_dense and site.address == site.storage:
            self._wholes[site.storage] = seen
        return seen

    def _keep(self, site: _Site, seen: Seen, keep: int) -> None:
        if keep > seen.kept and seen.fingerprint and not seen.is_garbage:
            if not seen.kept:
                self._journal.add_fingerprint(seen.value, seen.fingerprint)
            seen.kept = keep
            array = self._elements(site) if keep == SAVE else None
            if array is not None and self._journal.has_room(array.nbytes):
                self._journal.add_tensor(seen.value, np.array(array, order="C"))

    def _locate(self, tensor: Any) -> _Site:
        dtype, shape = elements.dtype_name(tensor.dtype), tensor.shape
        if tensor.has_init:  # reading it would draw its random numbers out of turn
            return _Site(tensor, self._layout(dtype, shape, (), "cpu", "lazy"), id(tensor), NONE)
        device = elements.device_name(tensor.device)
        layout = self._layout(dtype, shape, tuple(tensor.stride()), device, "")
        address = tensor.data_ptr() if layout.size else 0
        offset = tensor.storage_offset() * layout.dtype.itemsize if layout.dtype else 0
        return _Site(tensor, layout, address, address - offset)

    def _layout(
        self, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], device: str, form: str
    ) -> _Layout:
        key = dtype, shape, strides, device, form
        layout = self._layouts.get(key)
        if layout is None:
            if len(self._layouts) >= _CACHE_ENTRIES:
                self._layouts.clear()
            spec = Spec(dtype, tuple(shape), strides or (0,) * len(shape), device, form)
            dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            is_dense = all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=False))
            element = None if form == "lazy" else numpy_dtype(dtype)
            index = self._journal.add_spec(spec)
            layout = self._layouts[key] = _Layout(index, spec, element, math.prod(shape), is_dense)
        return layout

    def _elements(self, site: _Site) -> NDArray[Any] | None:
        spec, dtype = site.layout.spec, site.layout.dtype
        if site.array is not None or spec.form == "lazy":
            return site.array
        if dtype is None:
            self._unseen(f"tensors of {spec.dtype} cannot be read")
        elif not site.layout.size:
            site.array = np.empty(spec.shape, dtype)
        elif spec.device == "cpu" and site.storage:
            site.array = elements.in_place(site.address, dtype, spec.shape, spec.strides)
        else:
            try:
                site.array = elements.copied(site.tensor)
            except Exception as error:  # one odd tensor is no reason to stop recording
                self._unseen(f"some tensors could not be read: {type(error).__name__}")
        return site.array

    def _fingerprint(self, site: _Site) -> bytes:
        layout = site.layout
        if self._looks and site.storage > 0 and layout.size and layout.spec.device == "cpu":
            if fingerprint := elements.fingerprint_in_place(site.address, layout.spec):
                return fingerprint
        array = self._elements(site) if self._looks else None
        return b"" if array is None else fingerprint_array(array)
