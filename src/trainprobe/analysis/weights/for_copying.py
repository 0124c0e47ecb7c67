"""Pairs the weights of two models that do not yet have the same values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from trainprobe.analysis.weights.by_name import mapped_names, plain_name
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.names import abridged


class Described(NamedTuple):
    shape: tuple[int, ...]
    is_needed: bool = True  # a buffer that only one framework has is not
    is_transposed: bool = False  # its layer keeps a matrix as [in, out]


Model = Mapping[str, Described]


def pair_for_copying(source: Model, target: Model, mapping: ModuleMapping | None) -> dict[str, str]:
    """The target's names to the source's: by the mapping, by name, then by order and shapes."""
    by_name, pairs, used = {plain_name(name): name for name in source}, {}, set()
    for name in target if mapping else ():
        assert mapping is not None
        for entry, other in mapped_names(name, mapping):
            if plain_name(other) in by_name:
                pairs[name] = by_name[plain_name(other)]
                used.add(entry)
                break
    if mapping and (idle := [entry for entry in mapping.entries if entry not in used]):
        raise TrainprobeError(
            f"{mapping.origin}: {idle[0]!r} pairs no weights. The target's names go on the left."
        )
    mapped = set(pairs.values())
    by_name = {key: name for key, name in by_name.items() if name not in mapped}
    named = {name: by_name.get(plain_name(name)) for name in target if name not in pairs}
    named |= _only_weights(source, target, named, by_name)
    # A number is only a position, which a layer without weights shifts.
    shifted = {_place(n)[0] for n, other in named.items() if other is None and target[n].is_needed}
    for name, namesake in named.items():
        parent, number = _place(name)
        if namesake and not (number.isdecimal() and parent in shifted):
            pairs[name] = namesake
    theirs, ours = _left_over(source, set(pairs.values())), _left_over(target, set(pairs))
    if list(map(_outline, theirs)) == list(map(_outline, ours)):
        for left, right in zip(ours, theirs, strict=True):
            pairs |= {left[word][0]: right[word][0] for word in left}
    for side, model, taken in (
        ("target", target, set(pairs)),
        ("source", source, set(pairs.values())),
    ):
        if lone := [name for name, each in model.items() if each.is_needed and name not in taken]:
            raise TrainprobeError(
                f"nothing was copied: the {side}'s {abridged(lone)} found no counterpart. "
                "Give a mapping from the target's modules to the source's."
            )
    return pairs


def must_transpose(source: Described, target: Described, name: str) -> bool:
    """Dimensions of length 1 may come and go, as in a one-dimensional convolution."""
    theirs, ours = (tuple(n for n in each.shape if n != 1) for each in (source, target))
    if theirs == ours and source.is_transposed == target.is_transposed:
        return False
    if len(source.shape) == 2 and theirs[::-1] == ours:
        return True
    raise TrainprobeError(
        f"nothing was copied: {name} has the shape {list(target.shape)}, and its counterpart "
        f"{list(source.shape)}. If they are different layers, give a mapping."
    )


def _only_weights(
    source: Model, target: Model, named: Mapping[str, str | None], by_name: Mapping[str, str]
) -> dict[str, str]:
    """Pairs a module's one weight that has no namesake, such as PReLU's `w`, with the other's."""
    taken = set(named.values())
    lone: tuple[dict[str, list[str]], ...] = defaultdict(list), defaultdict(list)
    for name in by_name.values():
        if name not in taken and source[name].is_needed:
            lone[0][plain_name(name).rpartition(".")[0]].append(name)
    for name, other in named.items():
        if other is None and target[name].is_needed:
            lone[1][plain_name(name).rpartition(".")[0]].append(name)
    return {
        ours[0]: theirs[0]
        for module, ours in lone[1].items()
        if len(ours) == len(theirs := lone[0][module]) == 1
        and source[theirs[0]].shape == target[ours[0]].shape
    }


def _place(name: str) -> tuple[str, str]:
    """The path of its module's parent, and the module's name there."""
    return name.rpartition(".")[0].rpartition(".")[::2]


def _left_over(model: Model, taken: set[str]) -> list[dict[str, tuple[str, Described]]]:
    """Module by module, each weight under its name in PyTorch's words."""
    modules: dict[str, dict[str, tuple[str, Described]]] = defaultdict(dict)
    for name, each in model.items():
        word = plain_name(name).rpartition(".")[2]
        if name not in taken and (each.is_needed or word.startswith("running_")):
            modules[name.rpartition(".")[0]][word] = name, each
    return list(modules.values())


def _outline(module: dict[str, tuple[str, Described]]) -> dict[str, list[int]]:
    return {word: sorted(n for n in each.shape if n != 1) for word, (_, each) in module.items()}
