"""Pairs weights whose names, or the user's mapping, say that they are the same."""

from collections import Counter
from collections.abc import Iterator

from trainprobe.analysis.weights.links import NUMBER, REFERENCE, SUSPECT, Link, Pairing
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import WRAPPER_NAMES

_CONTAINERS = {"model", "state_dict", "model_state_dict", "model_state", "net", "network"}
_MINDSPORE = {
    "gamma": "weight", "beta": "bias", "embedding_table": "weight",
    "moving_mean": "running_mean", "moving_variance": "running_var",
}  # fmt: skip
_LONGEST_PREFIX = 3


def pair_by_mapping(pairing: Pairing, mapping: ModuleMapping) -> None:
    """An entry names a weight, or a module and with that all the weights in it."""
    reference = pairing.sides[REFERENCE].weights
    plain = by_plain_name(list(reference))
    used = set()
    for name in pairing.free(SUSPECT):
        for entry, target in mapped_names(name, mapping):
            if found := target if target in reference else plain.get(plain_name(target)):
                pairing.links.append(Link(found, name, "mapping"))
                used.add(entry)
                break
    for left, right in mapping.entries.items():
        if left not in used:
            raise TrainprobeError(
                f"{mapping.origin}: `{left}: {right}` pairs no weights. The suspect's names go on "
                "the left; without --mapping, --csv FILE lists them."
            )


def pair_by_name(pairing: Pairing) -> None:
    reference = set(pairing.free(REFERENCE))
    pairing.links += [Link(n, n, "name") for n in pairing.free(SUSPECT) if n in reference]
    for attempt in range(2):
        ours, theirs = (by_plain_name(pairing.free(side)) for side in (REFERENCE, SUSPECT))
        if attempt and not pairing.links:
            ours, theirs = _without_prefix(ours, theirs), _without_prefix(theirs, ours)
        pairing.links += [Link(ours[key], theirs[key], "name") for key in theirs if key in ours]


def mapped_names(name: str, mapping: ModuleMapping) -> Iterator[tuple[str, str]]:
    for parts in name.split("."), plain_name(name).split("."):
        for length in range(len(parts), 0, -1):
            if hit := mapping.lookup(".".join(parts[:length])):
                yield hit[0], ".".join(filter(None, [hit[1], *parts[length:]]))


def plain_name(name: str) -> str:
    """Without what wrappers and trainers add, and in PyTorch's words."""
    *path, last = name.split(".")
    path = [part for part in path if part not in WRAPPER_NAMES]
    while path and path[0] in _CONTAINERS:
        del path[0]
    return ".".join([*path, _MINDSPORE.get(last, last)])


def by_plain_name(names: list[str]) -> dict[str, str]:
    counts = Counter(map(plain_name, names))
    return {key: name for name in names if counts[key := plain_name(name)] == 1}


def _without_prefix(names: dict[str, str], others: dict[str, str]) -> dict[str, str]:
    """A model inside another has its names after one prefix, such as `bert.`."""
    votes: Counter[str] = Counter()
    for name in names:
        parts = name.split(".")
        for length in range(1, min(len(parts), _LONGEST_PREFIX + 1)):
            prefix = ".".join(parts[:length])
            votes[prefix] += ".".join(parts[length:]) in others and not NUMBER.search(prefix)
    (prefix, most), (_, second) = [*votes.most_common(2), ("", 0), ("", 0)][:2]
    if most == second or 2 * most <= len(others):
        return names
    return {key.removeprefix(f"{prefix}."): name for key, name in names.items()}
