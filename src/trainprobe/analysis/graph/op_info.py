"""What analyses need to know of a signature, worked out once."""

import re
from typing import Any

from msgspec.structs import replace

from trainprobe.operators import Role, lookup, short_name
from trainprobe.operators.rules.summing import FUSED, MIXING
from trainprobe.schema.records import COLLECTIVE, UNSEEN, VIEW, Kind, Signature

_CONCATENATIONS = ("fsdp.all_gather_copy_in", "fsdp.chunk_cat", "aten._chunk_cat")
_STANDARD_NAMESPACES = ("aten", "prims")
_DROPOUT_STATE = ("seed", "offset", "numels")  # Ascend leaves them uninitialised without dropout
_LIST_ITEM = re.compile(r"(.*)\[(\d+)\]")


class ForeachItem:
    """One independent computation. An operator over lists of tensors has one for each item."""

    __slots__ = ("arguments", "inputs", "outputs")

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.inputs: list[tuple[int, str]] = []  # slot and argument
        self.outputs: list[tuple[int, str]] = []


class OpInfo:
    def __init__(self, signature: Signature, on_ascend: bool = False) -> None:
        self.signature, self.kind = signature, signature.kind
        namespace, _, short = signature.name.partition(".")
        operator = signature.kind == Kind.OPERATOR
        self.standard = namespace in _STANDARD_NAMESPACES
        self.is_unseen = operator and signature.name.startswith(UNSEEN)
        self.name = (
            short_name(signature.name) if operator and not self.is_unseen else signature.name
        )
        if signature.name in _CONCATENATIONS:
            self.name, self.standard = "cat", True
        self.roles = lookup(self.name).roles if operator else Role.NONE
        copies = bool(self.roles & (Role.COPY | Role.ALLOCATES) or signature.traits & VIEW)
        self.is_copy = operator and copies  # then it is never paired and never counted
        rule, is_collective = lookup(self.name).rule, signature.traits & COLLECTIVE
        # It does in one call what may take many, so its bound has to be wide.
        self.is_fused = operator and not (copies or is_collective)
        self.is_fused &= not self.standard or rule is None or rule in FUSED
        # It may have written only a part of memory that was uninitialised.
        self.fills_buffers = self.is_unseen or not (
            self.standard or is_collective or set(signature.written).isdisjoint(signature.unread)
        )
        self.fills_buffers |= Role.PARTLY_WRITTEN in self.roles
        self.is_commutative = Role.COMMUTATIVE in self.roles
        self.read = [i for i in range(len(signature.inputs)) if i not in signature.unread]
        if self.name.endswith("batch_norm_backward") and signature.arguments.get("train", True):
            # It is handed them, from before or after their update, but uses the batch's own.
            self.read = [i for i in self.read if not signature.inputs[i].startswith("running_")]
        # Calls pair by all that they take, so that one on Ascend finds its like on another device.
        self.taken = self.read
        self.operation = self.name, len(self.taken), len(signature.outputs)
        self._own = _vendors_own(signature) if on_ascend else ()
        self.read = [i for i in self.read if not self._own or signature.inputs[i] not in self._own]
        self.factors: frozenset[str] = frozenset()  # inputs whose relative errors it passes on
        if operator and self.standard and lookup(self.name).rule in MIXING:
            is_fused = self.name.startswith(("add", "badd"))
            names = (signature.inputs[slot] for slot in self.read)
            self.factors = frozenset(n for n in names if not _is_added(n, is_fused))
        self.settings = repr(signature.arguments)
        # All but the scalar arguments, which an optimizer changes in every step.
        self.form = hash((repr(replace(signature, arguments={}, saved_text={})), *self.read))
        over_lists = short.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        self.items = self._foreach_items(over_lists and "[" in "".join(signature.inputs[:1]))
        self.item_of = {slot: each for each in self.items for slot, _ in each.outputs}

    def _foreach_items(self, over_lists: bool) -> list[ForeachItem]:
        signature = self.signature
        slots = self.read or (range(len(signature.inputs)) if self.is_copy else ())
        if not over_lists:
            arguments = signature.arguments
            if Role.ATTENTION in self.roles and arguments.get("keep_prob", 1) == 1:
                arguments = {k: v for k, v in arguments.items() if k not in _DROPOUT_STATE}
            each = ForeachItem(arguments)
            each.inputs = [(slot, signature.inputs[slot]) for slot in slots]
            each.outputs = [x for x in enumerate(signature.outputs) if x[1] not in self._own]
            # Under a dispatch mode, PyTorch computes singular vectors that nobody has asked for.
            if arguments.get((op := lookup(self.name)).asks_for_others) is False:
                each.outputs = [(slot, name) for slot, name in each.outputs if name in op.unique]
            return [each]
        items: dict[int, ForeachItem] = {}
        shared = []
        for slot, name in enumerate(signature.outputs):
            match = _LIST_ITEM.fullmatch(name)
            item = int(match[2]) if match else -1
            if item not in items:
                items[item] = ForeachItem(
                    {k: _element_of(v, item) for k, v in signature.arguments.items()}
                )
            items[item].outputs.append((slot, match[1] if match else name))
        for slot in slots:
            match = _LIST_ITEM.fullmatch(signature.inputs[slot])
            if not match:
                shared.append((slot, signature.inputs[slot]))
            elif int(match[2]) in items:
                items[int(match[2])].inputs.append((slot, match[1]))
        for each in items.values():
            each.inputs += shared
        return list(items.values())


def shared_inputs(first: ForeachItem, second: ForeachItem) -> tuple[ForeachItem, ForeachItem]:
    """Without the inputs that only one of them can compare."""
    fewer, more = sorted((first, second), key=lambda each: len(each.inputs))
    if not set(fewer.inputs) < set(more.inputs):
        return first, second
    cut = ForeachItem(more.arguments)
    cut.inputs, cut.outputs = fewer.inputs, more.outputs
    return (first, cut) if first is fewer else (cut, second)


def paired_outputs(
    first: ForeachItem, second: ForeachItem
) -> list[tuple[tuple[int, str], tuple[int, str]]]:
    """In their order, unless one has some of the other's under the same slots and names."""
    if len(first.outputs) != len(second.outputs):
        fewer, more = sorted((first.outputs, second.outputs), key=len)
        if set(fewer) <= set(more):
            return [(each, each) for each in fewer]
    return list(zip(first.outputs, second.outputs, strict=False))


def _vendors_own(signature: Signature) -> tuple[str, ...]:
    """Inputs and results on Ascend that cannot be compared."""
    # Some of its kernels save the variance there, and others the inverse deviation.
    if signature.name == "aten.native_batch_norm":
        return ("out2",)
    if signature.name == "aten.native_batch_norm_backward":
        return ("save_invstd",)
    if signature.name == "npu.npu_rotary_mul_backward":  # unwritten, unless the tables learn
        learning = {signature.inputs[slot] for slot in signature.requires_grad}
        return () if learning & {"r1", "r2"} else ("out1", "out2")
    return ()


def _element_of(value: Any, item: int) -> Any:
    return value[item] if isinstance(value, list) and 0 <= item < len(value) else value


def _is_added(argument: str, is_fused: bool) -> bool:
    is_statistic = argument.startswith("running_") or argument.endswith("mean")
    return is_statistic or argument == ("self" if is_fused else "bias")
