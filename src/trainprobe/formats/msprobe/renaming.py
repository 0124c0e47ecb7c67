"""Applies the cell, layer and API mappings: a target's entry, as the reference would name it."""

from collections.abc import Iterable

from trainprobe.formats.msprobe.mappings import Mappings, Names
from trainprobe.formats.msprobe.names import EntryName, parse_name

_MINT = {"Mint": "Torch", "MintFunctional": "Functional", "MintDistributed": "Distributed"}
_ROOT = "TopLayer"


class Renaming:
    def __init__(self, mappings: Mappings, target: Iterable[str], reference: Iterable[str]) -> None:
        self._mappings = mappings
        ours, theirs = ([*map(parse_name, names)] for names in (target, reference))
        self._classes = {name.name: name.class_name for name in ours if name.is_module}
        self._their_classes = {name.name: name.class_name for name in theirs if name.is_module}
        self._their_paths = Names({path: path for path in self._their_classes})
        self._their_apis = Names({name.name: name.name for name in theirs if not name.is_module})
        self._modules = {path: self._module(path, kind) for path, kind in self._classes.items()}
        self._apis = {api: self._api(api) for api in {n.name for n in ours if not n.is_module}}

    def __call__(self, text: str) -> str:
        name = parse_name(text)
        if name.is_module:
            return _spelt(name, *self._modules.get(name.name, (name.name, name.class_name)))
        return self._apis.get(name.name, name.name) + text[len(name.name) :]

    def mapped_modules(self) -> dict[str, str]:
        """The paths of those that the reference has, and that the mappings rename."""
        return {
            path: other
            for path, (other, kind) in self._modules.items()
            if other in self._their_classes and (other, kind) != (path, self._classes[path])
        }

    def moved_modules(self) -> dict[str, str]:
        """What the engine needs to know of the mappings."""
        paths = ((path, other) for path, (other, _) in self._modules.items())
        return {path: other for path, other in paths if path != other in self._their_classes}

    def arguments(self, text: str) -> dict[str, str]:
        name, apis = parse_name(text), self._mappings.apis
        rule = apis.find(name.name) if apis else None
        if rule is None or self._mappings.arguments is None:
            return {}
        moves = self._mappings.arguments[rule]
        if name.direction != "backward":
            return moves
        # A backward entry takes the gradients of the outputs, and gives those of the inputs.
        return {_mirrored(left): _mirrored(right) for left, right in moves.items()}

    def _module(self, path: str, kind: str) -> tuple[str, str]:
        rules: list[tuple[Names, str]] = []
        if layers := self._mappings.layers:
            path = self._by_layers(path, layers, rules)
            kind = self._their_classes.get(self._their_paths.find(path) or path, kind)
        if cells := self._mappings.cells:
            whole = f"{path}.{kind}"
            if rule := cells.find(whole):
                whole = cells.pairs[rule]
                rules.append((cells, rule))
            else:
                for rule, other in cells.pairs.items():
                    if rule in whole:
                        whole = whole.replace(rule, other)
                        rules.append((cells, rule))
            path, _, kind = whole.rpartition(".")
        if rules and (found := self._their_paths.find(path)) is not None:
            if self._their_classes[found].casefold() == kind.casefold():
                path, kind = found, self._their_classes[found]
                for names, rule in rules:
                    names.used.add(rule)
        return path, kind

    def _by_layers(self, path: str, layers: Names, rules: list[tuple[Names, str]]) -> str:
        parts, renamed, start = path.split("."), [], 0
        owners = [_ROOT, *self._classes_without_entries(layers)]
        while start < len(parts):
            # A child may lie several levels down, as in `layers.0`. The longest name wins.
            children = ((end, ".".join(parts[start:end])) for end in range(len(parts), start, -1))
            found = (
                (end, rule)
                for end, child in children
                for owner in owners
                if (rule := layers.find(f"{owner}.{child}"))
            )
            end, rule = next(found, (start + 1, ""))
            renamed.append(layers.pairs[rule] if rule else parts[start])
            rules += [(layers, rule)] * bool(rule)
            start, owners = end, [self._classes.get(".".join(parts[:end]), "")]
        return ".".join(renamed)

    def _classes_without_entries(self, layers: Names) -> list[str]:
        """The root module has no entry, so any of these may be its class."""
        known = {kind.casefold() for kind in set(self._classes.values())}
        owners = dict.fromkeys(rule.partition(".")[0] for rule in layers.pairs)
        return [owner for owner in owners if owner.casefold() not in known]

    def _api(self, api: str) -> str:
        apis = self._mappings.apis
        if apis is None and self._mappings.layers is None:
            return api
        if apis and (rule := apis.find(api)):
            if found := self._their_apis.find(apis.pairs[rule]):
                apis.used.add(rule)
            return found or apis.pairs[rule]
        prefix, _, bare = api.partition(".")
        prefixes = [_MINT.get(prefix, prefix), *["Torch"] * (prefix == "Functional")]
        choices = (f"{each}.{bare}" for each in prefixes)
        return next((choice for choice in choices if choice in self._their_apis.pairs), api)


def _spelt(name: EntryName, path: str, kind: str) -> str:
    return ".".join(filter(None, ("Module", path, kind, name.direction, name.number)))


def _mirrored(key: str) -> str:
    if key.startswith(".input."):
        return key.replace(".input.", ".output.", 1)
    return key.replace(".output.", ".input.", 1)
