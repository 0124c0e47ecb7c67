"""Values in a job of several ranks: those that are still under way, and parts of larger ones."""

from collections.abc import Callable

import torch

from trainprobe.capture.arrivals import Arrival
from trainprobe.capture.journal import FINGERPRINT, MENTION
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch.values import ValueTracker
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.capture.torch_base.unwrapping import has_data
from trainprobe.numerics.cuts import Box
from trainprobe.schema.records import NONE, Origin, Value


class JobValues(ValueTracker):
    def look(self, tensor: torch.Tensor, keep: int, afresh: bool = False) -> int:
        """As `read`, where the program itself need not have waited for a collective yet."""
        arrival = self._under_way(tensor) if keep else None
        if arrival is None:
            return self.read(tensor, keep, afresh)
        value = self.read(tensor, MENTION)
        arrival.then.append(self._later(tensor, keep))
        return value

    def expect(self, tensor: torch.Tensor, keep: int, is_done: Callable[[], bool]) -> None:
        """Another rank is writing `tensor`: keep it once that is over."""
        site = self._locate(tensor)
        memory = site.memory or self._bind(site, Origin.UNRECORDED)
        arrival = self.arrivals.expect(Arrival(memory, site.start, site.end, is_done))
        if keep:
            arrival.then.append(self._later(tensor, keep))

    def is_being_delivered(self, tensor: torch.Tensor) -> bool:
        """If `tensor` is under way, the write that follows completes it."""
        if arrival := self._under_way(tensor):
            arrival.is_done = lambda: True
        return arrival is not None

    def arrived(self, tensor: torch.Tensor) -> None:
        site = self._locate(tensor)
        if site.memory is not None:
            self.arrivals.land(site.memory, site.start, site.end)

    def part(self, tensor: torch.Tensor, box: Box) -> int:
        """A new value: `tensor`, fingerprinted by its elements' positions in a larger one."""
        site = self._locate(tensor)
        if not has_data(site.form) or site.storage is site.tensor:
            return NONE
        local = site.tensor
        if not box.within and tuple(local.shape) != box.shape:
            return NONE
        layout = self._layout(
            local.dtype, box.shape, (0,) * len(box.shape), local.device, "part", 1
        )
        value = self._journal.add_value(Value(layout.spec, origin=Origin.EXTERNAL))

        def take(local: torch.Tensor) -> None:
            piece = local[box.within] if box.within else local
            if piece.is_cpu:
                fingerprint = fingerprint_host(piece, box.offset, box.whole)
                self._journal.add_fingerprint(value, fingerprint)
            elif not (piece.is_cuda and torch.cuda.is_current_stream_capturing()):
                self.devices.add(value, piece, box.offset, box.whole)

        if arrival := self._under_way(tensor):
            arrival.then.append(self._later(tensor, FINGERPRINT, take))
        else:
            self._attempt(site, take)
        return value

    def _under_way(self, tensor: torch.Tensor) -> Arrival | None:
        wrapper = distributed.unfinished_wrapper(tensor)
        if wrapper is None and not self.arrivals.waiting:
            return None
        site = self._locate(tensor)
        memory = site.memory or self._bind(site, Origin.EXTERNAL)
        found = self.arrivals.under_way(memory, site.start, site.end)
        if found is None and wrapper is not None and not memory.computed:  # no operators are seen
            found = Arrival(memory, site.start, site.end, lambda: bool(wrapper.completed))
            self.arrivals.expect(found)
        return found

    def _later(
        self, tensor: torch.Tensor, keep: int, take: Callable[[torch.Tensor], None] | None = None
    ) -> Callable[[], None]:
        """Keeps the present value of `tensor`, unless something has been written over it."""
        site = self._locate(tensor)
        memory, key = site.memory, (site.start, site.layout.order)
        region = memory.find(*key) if memory else None
        version = private.version(site.tensor) if memory and not memory.computed else None

        def keep_if_current() -> None:
            if memory is None or region is None or memory.find(*key) is not region:
                return
            if version is not None and version != private.version(site.tensor):
                return
            if take is None:
                self._keep(site, region, keep)
            else:
                self._attempt(site, take)

        return keep_if_current
