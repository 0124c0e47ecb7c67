"""Puts a dump's entries into the order in which they ran, and leaves out mere repetitions."""

from collections import defaultdict
from itertools import groupby

from trainprobe.formats.msprobe.items import Entry
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD, GRADIENTS, SAVED

Call = tuple[bool, str, str]  # a module or not, its name, and its number


def call_of(entry: Entry) -> Call:
    name = entry.name
    return name.is_module, name.name, name.number


def in_true_order(entries: list[Entry]) -> list[Entry]:
    """Version 8 lists a weight's gradient after the forward call, where nothing has made it yet."""
    early: dict[str, list[Entry]] = defaultdict(list)
    last_backward = {
        e.name.name: e for e in entries if e.name.is_module and e.name.direction == BACKWARD
    }
    ordered, saved_gradients = list[Entry](), list[Entry]()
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
    """Drops calls that checkpointing repeats with the same result. Each maps to its original.

    Version 26 does not mark them, so a stretch amid backward counts if most of it is known.
    A last stretch after backward that calls no module is the update.
    """
    kept, originals = list[Entry](), dict[Call, Call]()
    first: dict[object, Entry] = {}
    roughly: set[object] = set()  # with gradients on, another kernel may be chosen
    # Version 8 records its own hooks' calls.
    own = (entry for entry in entries if entry.name.name != "Tensor.view_as")
    stretches = [list(each) for _, each in groupby(own, lambda e: e.name.direction == FORWARD)]
    for number, stretch in enumerate(stretches):
        if stretch[0].name.direction != FORWARD or len(stretches) <= 2:
            kept += stretch
            continue
        if number == len(stretches) - 1 and not any(entry.name.is_module for entry in stretch):
            for entry in stretch:
                entry.is_update = True
            kept += stretch
            continue
        keys = [_identity(entry) for entry in stretch]
        rough = [_rough_identity(entry) for entry in stretch if entry.inputs.tensors]
        is_known = 2 * sum(key in roughly for key in rough) > len(rough)
        if not (is_known or any(entry.is_recomputed for entry in stretch)):
            first |= dict(zip(keys[::-1], stretch[::-1], strict=True))
            roughly.update(rough)
            kept += stretch
            continue
        for entry, key in zip(stretch, keys, strict=True):
            if key in first and None not in key:
                originals[call_of(entry)] = call_of(first[key])
            elif entry.outputs.tensors:
                entry.is_recomputed = True
                kept.append(entry)
    return kept, originals


def _identity(entry: Entry) -> tuple[object, ...]:
    # Recomputation may stop inside a module, which then has no result.
    tensors = entry.inputs.tensors + (() if entry.name.is_module else entry.outputs.tensors)
    return entry.name.name, *[tensor.contents for tensor in tensors]


def _rough_identity(entry: Entry) -> tuple[object, ...]:
    first = entry.inputs.tensors[0]
    if isinstance(first.statistics, tuple):
        return entry.name.name, "{} {:.3g} {:.3g}".format(*first.statistics)
    return entry.name.name, first.contents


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
