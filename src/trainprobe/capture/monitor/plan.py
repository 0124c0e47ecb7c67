"""What a monitor measures, where and when."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainprobe.capture import options as parse
from trainprobe.capture.options import Spans
from trainprobe.schema.errors import TrainprobeError

DEFAULT = ("local_gradients", "gradients", "weights", "buffers", "optimizer_state")
OF_MODULES = ("activations", "inputs", "activation_gradients", "attention", "spread", "similarity")
MEASURES = (
    *DEFAULT,
    *OF_MODULES,
    *("micro_gradients", "weights_before", "moments", "agreement", "spectrum"),
    *("underflow", "histogram", "signs", "collectives"),
)
_ALL = Spans()
_GROUPS = {"default": DEFAULT, "all": MEASURES, "none": ()}


@dataclass(frozen=True)
class Plan:
    measures: frozenset[str] = frozenset(DEFAULT)
    modules: tuple[str, ...] = ()
    steps: Spans = _ALL
    ranks: Spans = _ALL
    every: int = 1

    def wants(self, step: int, rank: int, follows_skip: bool = False) -> bool:
        """Skipped updates are followed step by step, to see whether they ever end."""
        is_due = step in self.steps and (step % self.every == 0 or follows_skip)
        return is_due and rank in self.ranks and bool(self.measures)

    def changed(self, given: Mapping[str, Any]) -> "Plan":
        """None puts an option back to its default."""
        names = [field.name for field in dataclasses.fields(self)]
        changes = {}
        for name, value in given.items():
            name = parse.parse_choice("the monitor's option", name, names)
            changes[name] = getattr(Plan, name) if value is None else _parsed(name, value)
        return dataclasses.replace(self, **changes)


def _parsed(name: str, value: Any) -> Any:
    if name == "every":
        is_typed = isinstance(value, str) and value.isdecimal() and len(value) < 18
        return parse.parse_count(name, int(value) if is_typed else value, 1)
    if name in ("steps", "ranks"):
        return parse.parse_numbers(name, value)
    if isinstance(value, Mapping):
        raise TrainprobeError(f"{name}: give a name, or a list of them.")
    patterns = parse.parse_patterns(name, value)
    if name == "modules":
        return patterns
    words = (parse.parse_choice(name, p.replace("-", "_"), (*_GROUPS, *MEASURES)) for p in patterns)
    return frozenset(measure for word in words for measure in _GROUPS.get(word, (word,)))
