"""Entry names, and which of them `scope`, `list`, `data_mode` and `risk_level` select."""

import re
from collections import Counter
from dataclasses import dataclass

from trainprobe.compat.config import Config, compile_pattern

# These rearrange, convert or create values, and compute nothing.
_LOW_RISK = frozenset(
    """reshape reshape_as view_as transpose transpose_ permute unbind squeeze squeeze_ unsqueeze
    unsqueeze_ flatten unflatten expand expand_as repeat chunk split split_with_sizes cat concat
    stack to type_as float double half bfloat16 long int short bool byte char __bool__ arange
    full""".split()
)
_GRADED = ("Tensor", "Torch", "Functional", "Mint", "MintFunctional")
_CORE = re.compile(
    r"attention|embedding|gather|addmm|(batch|layer|group|instance|rms)_norm"
    r"|\.conv(\d|_transpose|olution)|matmul|\.b?mm$"
)


@dataclass(frozen=True, slots=True)
class Call:
    """One call of an API or a module."""

    stem: str  # Functional.linear, or Module.fc.Linear
    number: int
    is_module: bool
    parent: "Call | None"
    is_named: bool = False  # by `module_dump`, which dumps it at any level

    def name(self, direction: str) -> str:
        if self.is_module:
            return f"{self.stem}.{direction}.{self.number}"
        return f"{self.stem}.{self.number}.{direction}"


class Selection:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._listed = {text: compile_pattern(text) for text in config.listed}
        self._saved = {text: compile_pattern(text) for text in config.tensor_list}
        self._matched: set[str] = set()
        self.next_step()

    def next_step(self) -> None:
        self.counts: Counter[str] = Counter()
        self._in_scope = not self._config.scope

    def number(self, stem: str) -> int:
        self.counts[stem] += 1
        return self.counts[stem] - 1

    def begins(self, name: str) -> bool:
        """Whether an entry that begins now lies inside `scope`."""
        if name in self._config.scope:
            self._matched.add(name)
            self._in_scope |= name == self._config.scope[0]
        return self._in_scope

    def ends(self, name: str) -> None:
        if self._config.scope[1:] == (name,):
            self._in_scope = False

    def wants(self, call: Call, direction: str, name: str = "") -> bool:
        """By all but `scope`. A listed module stands for all that runs inside it."""
        if direction not in self._config.directions:
            return False
        name = name or call.name(direction)
        if self._listed and self._matches(self._listed, name):
            return True  # whatever its risk: it was asked for by name
        around = call.parent
        while self._listed and around and not self._matches(self._listed, around.name(direction)):
            around = around.parent
        if self._listed and around is None:
            return False
        return call.is_module or self._is_risky(call.stem) or self.saves(name)

    def selects(self, call: Call) -> bool:
        """Whether a call that begins now is chosen, in either direction."""
        inside = self.begins(call.name("forward"))
        return inside and (self.wants(call, "forward") or self.wants(call, "backward"))

    def lists(self, name: str) -> bool:
        return not self._listed or self._matches(self._listed, name)

    def saves(self, name: str) -> bool:
        """Whether `tensor_list` names this entry."""
        return bool(self._saved) and self._matches(self._saved, name)

    def unmatched(self) -> list[str]:
        options = {"scope": self._config.scope, "list": self._listed, "tensor_list": self._saved}
        return [
            f"{option}: {text!r} matched nothing"
            for option, texts in options.items()
            for text in dict.fromkeys(texts)
            if text not in self._matched
        ]

    def _matches(self, patterns: dict[str, re.Pattern[str]], name: str) -> bool:
        found = [text for text, pattern in patterns.items() if pattern.search(name)]
        self._matched.update(found)
        return bool(found)

    def _is_risky(self, stem: str) -> bool:
        prefix, _, api = stem.partition(".")
        if self._config.risk_level == "ALL" or prefix not in _GRADED:
            return True
        return (
            api not in _LOW_RISK if self._config.risk_level == "FOCUS" else bool(_CORE.search(stem))
        )
