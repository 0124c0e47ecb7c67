"""Finds the reference's item for each item of the target, by msprobe's rules."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import cache

from msgspec.structs import replace

from trainprobe.compat.results.items import ABSENT, Dump, Item
from trainprobe.formats.msprobe.entries import read_parents
from trainprobe.formats.msprobe.mappings import Mappings, Names
from trainprobe.formats.msprobe.names import parse_name
from trainprobe.formats.msprobe.renaming import Renaming

Partner = tuple[str, Item] | None  # the reference's entry and item
_FLOATS = {8: {"float16", "bfloat16", "float32"}, 26: {"float16", "bfloat16", "float32", "float64"}}


@cache
def plain_dtype(dtype: str) -> str:
    """The same for PyTorch's and MindSpore's spellings."""
    return dtype.lower().removeprefix("torch.").removeprefix("mindspore.")


class _Keys:
    """Gives the entries of one dump, in their order, keys that are equal for partners."""

    def __init__(self, version: int, fuzzy: bool, parent_of: Callable[[str], str] | None) -> None:
        self._by_order, self._fuzzy, self._parent_of = version == 26, fuzzy, parent_of
        self._seen: dict[Hashable, int] = {}

    def __call__(self, name: str, original: str, items: list[Item]) -> Hashable:
        kind: Hashable
        if self._fuzzy:
            parts = replace(parse_name(name), number="")
            kind = parts, *(item.shape for item in items if not item.is_scalar)
        elif name.startswith(("Module.", "Cell.")):
            return _module_key(name)
        elif self._parent_of:
            kind = replace(parse_name(name), number=""), _module_key(self._parent_of(original))
        elif self._by_order and name.endswith(".backward"):
            kind = name.rsplit(".", 2)[0]  # 26 pairs these by their order, not their numbers
        else:
            return name
        self._seen[kind] = count = self._seen.get(kind, 0) + 1
        return kind, count


def _module_key(name: str) -> str:
    """Only 26 numbers the parameters' gradients."""
    name = "Module" + name[4:] if name.startswith("Cell.") else name
    return f"{name}.0" if name.endswith(".parameters_grad") else name


class Pairing:
    """Walks the target's entries, each with its items and their partners."""

    def __init__(
        self, target: Dump, reference: Dump, version: int, fuzzy: bool, mappings: Mappings
    ) -> None:
        self.target, self.reference = target, reference
        self._version, self._fuzzy, self._mappings = version, fuzzy, mappings
        self._renaming: Renaming | None = None
        self._named: dict[str, Partner] = {}  # the items that the data mapping asks for
        if mappings.cells or mappings.apis or mappings.layers:
            self._renaming = Renaming(mappings, target.names(), reference.names())

    def moved_modules(self) -> dict[str, str]:
        """The target's module paths that a mapping gives another path in the reference."""
        moved = self._renaming.moved_modules() if self._renaming else {}
        if self._mappings.items:
            for name, _, partners in self:
                for ours, theirs in ((parse_name(name), parse_name(p[0])) for p in partners if p):
                    if ours.is_module and theirs.is_module and ours.name != theirs.name:
                        moved.setdefault(ours.name, theirs.name)
        return moved

    def __iter__(self) -> Iterator[tuple[str, list[Item], list[Partner]]]:
        rename, by_item = self._renaming, self._mappings.items
        our_keys, their_keys = self._keys()
        unread = ((their_keys(name, name, items), (name, items)) for name, items in self.reference)
        # The reference is read only as far as needed, so dumps in the same order take no memory.
        waiting = dict(unread) if by_item else {}
        if by_item:
            wanted = Names({name: name for name in by_item.pairs.values()})
            for name, items in waiting.values():
                found = ((wanted.find(name + item.key), item) for item in items)
                self._named.update({rule: (name, item) for rule, item in found if rule})
        for name, items in self.target:
            key = our_keys(rename(name) if rename else name, name, items)
            if (entry := waiting.pop(key, None)) is None:
                for their_key, candidate in unread:
                    if their_key == key:
                        entry = candidate
                        break
                    waiting[their_key] = candidate
            other, theirs = entry or ("", [])
            moves = rename.arguments(name) if rename else None
            partners = self._partners(items, other, theirs, moves)
            if by_item:
                for index, item in enumerate(items):
                    if rule := by_item.find(name + item.key):
                        partners[index] = partner = self._named.get(by_item.pairs[rule])
                        by_item.used.update([rule] * bool(partner))
            yield name, items, partners
        deque(unread, 0)  # to learn whether it was cut short

    def _keys(self) -> tuple[_Keys, _Keys]:
        """Under a layer mapping, calls are counted within their module."""
        version, fuzzy, rename = self._version, self._fuzzy, self._renaming
        if self._mappings.layers and rename:
            ours, theirs = (read_parents(d.path.parent) for d in (self.target, self.reference))
            if ours and theirs:
                return (
                    _Keys(version, fuzzy, lambda name: rename(ours.get(name) or "")),
                    _Keys(version, fuzzy, lambda name: theirs.get(name) or ""),
                )
        return _Keys(version, fuzzy, None), _Keys(version, fuzzy, None)

    def _partners(
        self, items: list[Item], other: str, theirs: list[Item], moves: dict[str, str] | None
    ) -> list[Partner]:
        partners: list[Partner] = []
        if not moves and len(items) == len(theirs):
            for index, twin in enumerate(theirs):
                item = items[index]
                if item.key != twin.key or item.dtype != twin.dtype or item.shape != twin.shape:
                    break
                partners.append((other, twin))
            else:
                return partners
        by_key = {item.key: item for item in theirs}
        if moves:
            by_key = _moved(by_key, moves)
        partners = []
        for item in items:
            found = by_key.get(item.key)
            if found is None or (
                (found.dtype != item.dtype or found.shape != item.shape)
                and not self._may_pair(item, found)
            ):
                partners.append(None)
            else:
                partners.append((other, found))
        return partners

    def _may_pair(self, ours: Item, theirs: Item) -> bool:
        if self._version == 8 and ours.shape != theirs.shape:
            return False
        dtypes = {plain_dtype(ours.dtype), plain_dtype(theirs.dtype)}
        if ours.is_scalar and theirs.is_scalar and ABSENT.lower() not in dtypes:
            return True  # 1 against 1.0 is a difference worth a row
        return len(dtypes) == 1 or dtypes <= _FLOATS[self._version]


class PairingByValue(Pairing):
    """Of two engines. `items` gives the reference's for each of the target's."""

    def __init__(self, target: Dump, reference: Dump, version: int, items: dict[str, str]) -> None:
        super().__init__(target, reference, version, False, Mappings())
        self._items = items

    def __iter__(self) -> Iterator[tuple[str, list[Item], list[Partner]]]:
        wanted = set(self._items.values())
        theirs = {
            name + item.key: (name, item)
            for name, items in self.reference
            for item in items
            if name + item.key in wanted
        }
        for name, items in self.target:
            yield name, items, [theirs.get(self._items.get(name + each.key, "")) for each in items]


def _moved(by_key: dict[str, Item], moves: dict[str, str]) -> dict[str, Item]:
    """The reference's items under the target's keys. What is nested moves with its argument."""
    moved, taken = {}, set()
    for left, right in moves.items():
        for key, item in by_key.items():
            if key == right or key.startswith(f"{right}."):
                moved[left + key[len(right) :]] = item
                taken.add(key)
    return {key: item for key, item in by_key.items() if key not in taken} | moved
