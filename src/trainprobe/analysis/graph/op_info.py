"""What analyses need to know of a signature, worked out once."""

import re
from typing import Any

from trainprobe.schema.records import VIEW, Kind, Signature

# These hand on their input's values, so they are never paired and never counted.
_COPIES = frozenset(
    "clone _to_copy to contiguous copy lift_fresh_copy _reshape_copy view_copy alias_copy "
    "detach wait_tensor _wrap_tensor_autograd set resize resize_as _pin_memory "
    "record_stream t transpose squeeze unsqueeze as_strided split_with_sizes_copy".split()
)
_CONCATENATIONS = ("fsdp.all_gather_copy_in", "fsdp.chunk_cat", "aten._chunk_cat")
_STANDARD_NAMESPACES = ("aten", "prims")
_LIST_ITEM = re.compile(r"(.*)\[(\d+)\]")


class Lane:
    """One independent computation. An operator over lists of tensors has one for each item."""

    __slots__ = ("arguments", "inputs", "outputs")

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.inputs: list[tuple[int, str]] = []  # slot and argument
        self.outputs: list[tuple[int, str]] = []


class Role:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.kind = signature, signature.kind
        namespace, _, short = signature.name.partition(".")
        operator = signature.kind == Kind.OPERATOR
        self.standard = namespace in _STANDARD_NAMESPACES
        short = short if short.endswith("__") else short.removesuffix("_")
        self.name = short.removeprefix("_foreach_") if operator else signature.name
        if signature.name in _CONCATENATIONS:
            self.name, self.standard = "cat", True
        allocates = self.name.startswith(("empty", "new_empty"))
        copies = self.name in _COPIES or allocates or bool(signature.traits & VIEW)
        self.is_copy = operator and copies
        self.read = [i for i in range(len(signature.inputs)) if i not in signature.unread]
        if self.name.endswith("batch_norm_backward") and signature.arguments.get("train", True):
            # It is handed them, from before or after their update, but uses the batch's own.
            self.read = [i for i in self.read if not signature.inputs[i].startswith("running_")]
        self.operation = self.name, len(self.read), len(signature.outputs)
        self.settings = repr(signature.arguments)
        over_lists = short.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        self.lanes = self._lanes(over_lists and "[" in "".join(signature.inputs[:1]))
        self.lane_of = {slot: lane for lane in self.lanes for slot, _ in lane.outputs}

    def _lanes(self, over_lists: bool) -> list[Lane]:
        signature = self.signature
        slots = self.read or (range(len(signature.inputs)) if self.is_copy else ())
        if not over_lists:
            lane = Lane(signature.arguments)
            lane.inputs = [(slot, signature.inputs[slot]) for slot in slots]
            lane.outputs = list(enumerate(signature.outputs))
            return [lane]
        lanes: dict[int, Lane] = {}
        shared = []
        for slot, name in enumerate(signature.outputs):
            match = _LIST_ITEM.fullmatch(name)
            item = int(match[2]) if match else -1
            if item not in lanes:
                lanes[item] = Lane({k: _item_of(v, item) for k, v in signature.arguments.items()})
            lanes[item].outputs.append((slot, match[1] if match else name))
        for slot in slots:
            match = _LIST_ITEM.fullmatch(signature.inputs[slot])
            if not match:
                shared.append((slot, signature.inputs[slot]))
            elif int(match[2]) in lanes:
                lanes[int(match[2])].inputs.append((slot, match[1]))
        for lane in lanes.values():
            lane.inputs += shared
        return list(lanes.values())


def _item_of(value: Any, item: int) -> Any:
    return value[item] if isinstance(value, list) and 0 <= item < len(value) else value
