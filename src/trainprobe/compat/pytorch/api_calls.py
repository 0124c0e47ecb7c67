"""Entries of APIs: level L1."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from trainprobe.capture.patching import Patches
from trainprobe.capture.torch_base import private
from trainprobe.compat.dumping import forward_entries
from trainprobe.compat.dumping.apis import COLLECTIVES, Api
from trainprobe.compat.dumping.backward import needs_backward
from trainprobe.compat.dumping.values import Entry
from trainprobe.compat.pytorch import gradients
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.pytorch.patching import stand_in
from trainprobe.compat.selection import Call

_Arguments = tuple[Any, ...]


class Listener(Protocol):
    def enter_api(self, call: Call) -> None: ...

    def leave_api(self, call: Call) -> None: ...


class _Collective(NamedTuple):
    """A collective whose result has not arrived. The dump never waits for one."""

    works: list[Any]
    call: Call
    entry: Entry
    received: Any


class ApiCalls:
    def __init__(self, dumper: Dumper) -> None:
        self._dumper = dumper
        self.listener: Listener | None = None
        self.muted = False  # by `module_dump`
        self._collectives: list[_Collective] = []

    def patch(self, patches: Patches, apis: list[Api]) -> None:
        for api in apis:
            patches.add(
                stand_in(api.owner, api.attribute, functools.partial(self._around, api.stem))
            )
        if torch.distributed.is_available():
            patches.add(stand_in(torch.distributed.Work, "wait", self._around_wait))

    def finish(self) -> None:
        """Complete the collectives that the program has not waited for by their handles."""
        collectives, self._collectives = self._collectives, []
        for works, call, entry, received in collectives:
            self._complete(call, entry, received if all(map(_has_ended, works)) else None)

    def _around(
        self, stem: str, original: Callable[..., Any], args: _Arguments, kwargs: dict[str, Any]
    ) -> Any:
        if stem == "Distributed.isend" and "group_src" in kwargs:
            # batch_isend_irecv knows isend by its identity, and takes our stand-in for irecv.
            kwargs["group_dst"] = kwargs.pop("group_src")
        dumper = self._dumper
        thread = dumper.thread
        if thread.busy or self.muted or not dumper.in_tokens or not dumper.is_watching():
            return original(*args, **kwargs)
        begun = dumper.guarded(self._begin, stem, args, kwargs)
        if begun is None:
            return original(*args, **kwargs)
        call, entry = begun
        thread.busy, thread.api, first_node = True, call, private.next_sequence_number()
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            failed = entry if forward_entries.is_failure(error) else None
            dumper.guarded(forward_entries.end_forward, dumper, call, failed)
            raise
        finally:
            thread.busy, thread.api = False, None
            if self.listener is not None:
                dumper.guarded(self.listener.leave_api, call)
        if stem.startswith("Distributed."):
            dumper.guarded(self._end_collective, call, entry, args, kwargs, result)
        else:
            dumper.guarded(self._end, call, entry, result, first_node)
        return result

    def _begin(
        self, stem: str, args: _Arguments, kwargs: dict[str, Any]
    ) -> tuple[Call, Entry | None]:
        call = self._dumper.new_call(stem, is_module=False)
        if self.listener is not None:
            self.listener.enter_api(call)
        return call, forward_entries.begin_forward(self._dumper, call, args, kwargs)

    def _end(self, call: Call, entry: Entry | None, result: Any, first_node: int) -> None:
        self._complete(call, entry, result)
        for output in forward_entries.differentiable(self._dumper, result):
            if output.grad_fn is not None:
                if needs_backward(self._dumper, call):
                    gradients.watch_api(self._dumper, call, output, first_node)
                break

    def _complete(self, call: Call, entry: Entry | None, result: Any) -> None:
        if entry is not None:
            forward_entries.add_result(self._dumper, entry, result)
        forward_entries.end_forward(self._dumper, call, entry)

    def _end_collective(
        self, call: Call, entry: Entry | None, args: _Arguments, kwargs: dict[str, Any], result: Any
    ) -> None:
        name, received = call.stem.partition(".")[2], None
        if place := COLLECTIVES.get(name):
            received = args[place[0]] if place[0] < len(args) else kwargs.get(place[1])
        elif name == "batch_isend_irecv":
            operations = args[0] if args else kwargs["p2p_op_list"]
            received = tuple(each.tensor for each in operations if each.op.__name__ == "irecv")
        handles = result if isinstance(result, list) else [result]
        works = [handle for handle in handles if hasattr(handle, "wait")]
        if entry is not None and works and received is not None:
            self._collectives.append(_Collective(works, call, entry, received))
            self._dumper.selection.ends(entry.name)
        else:
            self._complete(call, entry, received)

    def _around_wait(
        self, original: Callable[..., Any], args: _Arguments, kwargs: dict[str, Any]
    ) -> Any:
        result = original(*args, **kwargs)
        if self._collectives and self._dumper.is_watching():
            self._dumper.guarded(self._waited, args[0])
        return result

    def _waited(self, work: Any) -> None:
        for collective in self._collectives:
            collective.works[:] = [other for other in collective.works if other is not work]
            if not collective.works:
                self._complete(collective.call, collective.entry, collective.received)
        self._collectives = [collective for collective in self._collectives if collective.works]


def _has_ended(work: Any) -> bool:
    try:
        return bool(work.is_completed())
    except (AttributeError, RuntimeError):  # not every backend tells
        return False
