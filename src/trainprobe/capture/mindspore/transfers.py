"""Reads from a communication kernel's arguments who sends what to whom."""

from collections.abc import Callable

from mindspore import communication

from trainprobe.capture.journal import Journal
from trainprobe.schema.records import NONE, Call, Group, Header, Signature, Transfer


class Transfers:
    def __init__(self, journal: Journal, header: Header, unseen: Callable[[str], None]) -> None:
        self._journal, self._header, self._unseen = journal, header, unseen
        self._groups: dict[str, Group] = {}

    def add(self, signature: Signature, index: int, call: Call) -> None:
        namespace, _, pattern = signature.name.rstrip("_").partition(".")
        arguments = signature.arguments
        group = self._group(str(arguments.get("group"))) if namespace == "c10d" else None
        if group is None:
            self._unseen(f"the ranks of {signature.overload or signature.name} are not known")
            return
        peer = arguments.get("peer", NONE)
        peer = group.ranks[peer] if peer in range(len(group.ranks)) else NONE
        sent = tuple(v for slot, v in enumerate(call.inputs) if slot not in signature.unread)
        if pattern == "broadcast" and peer != self._header.rank:
            sent = ()
        reduction, tag = str(arguments.get("reduce_op", "")).lower(), arguments.get("tag", 0)
        number = self._journal.add_group(group)
        self._journal.add_transfer(
            Transfer(index, number, pattern, sent, call.outputs, NONE, reduction, peer, tag)
        )

    def _group(self, name: str) -> Group | None:
        if name not in self._groups:
            if name.endswith("_world_group"):
                ranks = list(range(self._header.world_size))
            else:
                try:
                    ranks = communication.get_process_group_ranks(name)
                except (RuntimeError, ValueError, TypeError):
                    return None
            self._groups[name] = Group(name, tuple(ranks))
        return self._groups[name]
