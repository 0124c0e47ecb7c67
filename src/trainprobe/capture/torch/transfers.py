"""Reads from a communication operator's arguments who sends what to whom."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace

from trainprobe.capture.journal import Journal
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.capture.torch import distributed
from trainprobe.schema.records import NONE, Group, Signature, Transfer

# The first of these that an operator's name holds, underscores aside, is its pattern.
_PATTERNS = "reduce_scatter all_reduce all_gather all_to_all broadcast barrier send recv".split()
_PATTERNS += "reduce gather scatter".split()
_GROUPS = ("process_group", "group_name")
_PEERS = ("root_rank", "src", "dst")
# Where one list is both sent and received, only the root does the one or the other.
_ONLY_ROOT_SENDS, _ONLY_ROOT_RECEIVES = ("broadcast", "scatter"), ("reduce", "gather")


class _Leg(NamedTuple):
    pattern: str
    peer: int
    tag: int
    sent: tuple[int, ...]  # input slots
    received: tuple[int, ...]


class Collective(NamedTuple):
    """One call's communication. A functional collective receives into its results."""

    signature: Signature
    process_group: Any
    group: int
    reduction: str
    legs: list[_Leg]
    scratch: tuple[int, ...]  # slots that are left with nothing worth comparing


class Transfers:
    def __init__(self, journal: Journal, rank: int, unseen: Callable[[str], None]) -> None:
        self._journal, self._rank, self._unseen = journal, rank, unseen
        # A group that outlives `destroy_process_group` leaves its threads running at exit, where
        # one that frees a tensor asks for Python, and aborts the process.
        self._groups: WeakKeyDictionary[Any, tuple[int, Group]] = WeakKeyDictionary()
        self.was_pickling = False
        self.seen = 0  # collectives that were understood
        self.in_batch = False  # inside `batch_isend_irecv`

    def is_pickling(self) -> bool:
        """Whether the operator at hand is still part of a collective on Python objects."""
        self.was_pickling = self.was_pickling and distributed.moves_objects(sys._getframe())
        return self.was_pickling

    def read(self, signature: Signature, named: dict[str, Any]) -> Collective | None:
        """None if it is no collective, or one that cannot be understood."""
        flat = signature.name.partition(".")[2].replace("_", "")
        pattern = next((p for p in _PATTERNS if p.replace("_", "") in flat), "")
        given = next((named[name] for name in _GROUPS if name in named), None)
        if given is None and pattern:
            self._unseen(f"the ranks of {signature.name} are not known: it names no group")
        if given is None or not (pattern or "op_list" in named):
            return None
        try:
            process_group = distributed.process_group(given)
            if process_group not in self._groups:
                group = distributed.describe_group(process_group)
                self._groups[process_group] = self._journal.add_group(group), group
            index, group = self._groups[process_group]
            reduction = distributed.reduction_name(named.get("reduce_op"))
            if reduction == "unknown":
                self._unseen("this release of PyTorch hides the reduction of some collectives")
            legs = _legs(pattern, signature, named, group, self._rank)
        except Exception as error:
            pass_on_if_from_handler(error)
            self._unseen(f"the ranks of {signature.name} are not known: {type(error).__name__}")
            return None
        self.seen += 1
        sent = {slot for leg in legs for slot in leg.sent}
        received = {slot for leg in legs for slot in leg.received}
        scratch = tuple(sent - received) if pattern == "reduce" else ()
        self.was_pickling = distributed.moves_objects(sys._getframe())
        if self.was_pickling:
            scratch, sent, received = tuple(received), set(), set()
            legs = [leg._replace(sent=(), received=()) for leg in legs]
        slots = range(len(signature.inputs))
        arguments = {**signature.arguments}
        if reduction:
            arguments["reduce_op"] = {"symbol": reduction}
        signature = replace(
            signature,
            arguments=arguments,
            written=tuple(sorted(received)),
            unread=tuple(slot for slot in slots if slot not in sent),
        )
        return Collective(signature, process_group, index, reduction, legs, scratch)

    def add(
        self,
        collective: Collective,
        call: int,
        inputs: tuple[int, ...],
        written: dict[int, int],
        results: tuple[int, ...],
    ) -> None:
        """`written` maps slots to their new values."""
        for leg in collective.legs:
            is_direct = leg.pattern in ("send", "recv")
            received = tuple(written[slot] for slot in leg.received)
            self._journal.add_transfer(
                Transfer(
                    call,
                    collective.group,
                    leg.pattern,
                    tuple(inputs[slot] for slot in leg.sent),
                    received or results,
                    NONE if is_direct else distributed.sequence_number(collective.process_group),
                    collective.reduction,
                    leg.peer,
                    leg.tag,
                )
            )


def new_results(
    collective: Collective, result: Any, given: list[torch.Tensor]
) -> list[torch.Tensor]:
    """What a functional collective returns in memory of its own."""
    if collective.signature.written or collective.legs[0].pattern == "send":
        return []
    listed = result if isinstance(result, list) else [result]
    return [t for t in listed if isinstance(t, torch.Tensor) and not any(t is g for g in given)]


def _legs(
    pattern: str, signature: Signature, named: dict[str, Any], group: Group, rank: int
) -> list[_Leg]:
    slots = tuple(range(len(signature.inputs)))
    if "op_list" in named:
        listed = zip(named["op_list"], named["peer_list"], named["tag_list"], slots, strict=True)
        return [
            _Leg("send", group.ranks[peer], tag, (slot,), ())
            if "send" in op
            else _Leg("recv", group.ranks[peer], tag, (), (slot,))
            for op, peer, tag, slot in listed
        ]
    peer = next((group.ranks[named[name]] for name in _PEERS if name in named), NONE)
    outputs = tuple(slot for slot in slots if signature.inputs[slot].startswith("out"))
    sent = tuple(slot for slot in slots if slot not in outputs)
    in_place = signature.name.endswith("_") and pattern in ("all_reduce", "reduce", "broadcast")
    received = sent if in_place or pattern == "recv" else outputs
    if pattern in ("recv", "barrier") or (pattern in _ONLY_ROOT_SENDS and peer != rank):
        sent = ()
    if pattern in _ONLY_ROOT_RECEIVES and peer != rank:
        received = ()
    return [_Leg(pattern, peer, int(named.get("tag", 0)), sent, received)]
