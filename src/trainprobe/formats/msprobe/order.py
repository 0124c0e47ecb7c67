"""Puts a dump's entries into the order in which they ran, and leaves out mere repetitions."""

from collections import defaultdict

from trainprobe.formats.msprobe.items import Entry
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD, GRADIENTS, SAVED

Call = tuple[bool, str, str]  # a module or not, its name, and its number


def call_of(entry: Entry) -> Call:
    return entry.name.is_module, entry.name.name, entry.name.number


def in_true_order(entries: list[Entry]) -> list[Entry]:
    """Version 8 lists a weight's gradient after the forward call, where nothing has made it yet."""
    early: dict[str, list[Entry]] = defaultdict(list)
    last_backward = {
        e.name.name: e for e in entries if e.name.is_module and e.name.direction == BACKWARD
    }
    ordered, saved_gradients = [], []
    for entry in entries:
        name = entry.name
        if name.direction == GRADIENTS and not name.number:
            early[name.name].append(entry)
        elif name.direction == SAVED and name.name.endswith("_grad"):
            saved_gradients.append(entry)
        else:
            if last_backward.get(name.name) is entry:
                ordered += early.pop(name.name, ())
            ordered.append(entry)
    rest = [entry for listed in early.values() for entry in listed]
    return ordered + rest[::-1] + saved_gradients[::-1]


def without_repetitions(entries: list[Entry]) -> tuple[list[Entry], dict[Call, Call]]:
    """Drops calls that checkpointing repeats with the same result. Each maps to its original."""
    kept, originals = [], dict[Call, Call]()
    first: dict[object, Entry] = {}
    in_backward = False
    for entry in entries:
        if entry.name.direction != FORWARD:
            in_backward |= entry.name.direction == BACKWARD
        elif entry.name.name == "Tensor.view_as":  # version 8 records its own hooks' calls
            continue
        else:
            # Recomputation may stop inside a module, which then has no result.
            tensors = entry.inputs.tensors + ([] if entry.name.is_module else entry.outputs.tensors)
            key = (entry.name.name, *[tensor.contents for tensor in tensors])
            original = first.setdefault(key, entry)
            is_known = original is not entry and bool(tensors) and None not in key
            if (is_known and in_backward) or (
                entry.is_recomputed and (is_known or not entry.outputs.tensors)
            ):
                originals[call_of(entry)] = call_of(original)
                continue
            in_backward &= entry.is_recomputed or not entry.outputs.tensors
        kept.append(entry)
    return kept, originals


def parents_by_path(entries: list[Entry]) -> dict[str, str | None]:
    """Without construct.json: a module's call ends before that of the module around it."""
    parents: dict[str, str | None] = {}
    later: list[Entry] = []
    for entry in reversed(entries):
        name = entry.name
        if name.is_module and name.direction != GRADIENTS:
            while later and not (
                name.name.startswith(later[-1].name.name + ".")
                and name.direction == later[-1].name.direction
            ):
                later.pop()
            parents[entry.label] = later[-1].label if later else None
            later.append(entry)
    return parents
