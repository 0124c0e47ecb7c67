"""Which scalar arguments of two calls really differ."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.dtypes import float_format
from trainprobe.schema.hidden import HIDDEN, holds_hidden, is_hidden
from trainprobe.schema.records import NONE

# These say where and how a result is stored, or which kernel is used, never what it is.
_IRRELEVANT = frozenset(
    "dtype device layout memory_format pin_memory non_blocking generator half_to_float "
    "copy input_dtype output_mask grad_input_mask sorted unsafe cudnn_enabled benchmark "
    "deterministic allow_tf32 process_group group_name async_op tag timeout foreach "
    "fused capturable differentiable inplace compute_uv compute_v".split()
)
# An integer under one of these names takes part in the arithmetic; under others it is geometry.
_ARITHMETIC = frozenset(
    "other alpha beta value exponent correction min max fill_value scalar scalars weight "
    "self threshold min_val max_val weight_decay momentum lr eps".split()
)
# Switches that choose another formula. Others, such as keepdim, only choose a spelling.
_FORMULA_SWITCHES = frozenset(
    "align_corners ceil_mode count_include_pad unbiased descending largest training antialias "
    "log_target scale_grad_by_freq amsgrad nesterov maximize centered "
    "decoupled_weight_decay".split()
)
_GROUP = re.compile(r"param_groups\[\d+\]\.")
_MASK_FILL = -1e4  # the mildest fill in common use
_TYPE_CONSTANTS = [
    constant
    for number in map(float_format, ("float64", "float32", "float16", "bfloat16"))
    if number is not None
    for constant in (2 * number.roundoff, number.spacing / number.roundoff / 2, number.largest)
]


class Changed(NamedTuple):
    name: str
    reference: Any
    suspect: Any
    gap: float  # relative; infinite for words, and 0 where only the values can tell

    def describe(self) -> str:
        name = "the scalar" if self.name in ("other", "scalar", "scalars") else self.name
        if holds_hidden(self.suspect) and holds_hidden(self.reference):
            return f"{name} is other text here than in the reference (both are hidden)"
        here, there = _distinct(self.suspect, self.reference)
        return f"{name} is {here} here and {there} in the reference"


def changed_settings(
    reference: Mapping[str, Any], suspect: Mapping[str, Any], dtypes_differ: bool
) -> list[Changed]:
    found = []
    for name, here in suspect.items():
        leaf = name.rpartition(".")[2]
        if name not in reference or leaf in _IRRELEVANT:
            continue
        there = reference[name]
        if isinstance(here, list) and isinstance(there, list) and len(here) == len(there):
            pairs = list(zip(there, here, strict=True))
        else:
            pairs = [(there, here)]
        gaps = [(_gap(leaf, a, b, dtypes_differ), a, b) for a, b in pairs]
        if differing := [gap for gap in gaps if gap[0] is not None]:
            gap, a, b = max(differing, key=lambda item: item[0] or 0.0)
            found.append(Changed(name, a, b, gap) if gap else Changed(name, there, here, 0.0))
    return found


def changed_groups(reference: Mapping[str, Any], suspect: Mapping[str, Any]) -> list[Changed]:
    """Frameworks order and merge groups in their own ways, so only the values in use count."""
    theirs, ours = _values_in_use(reference), _values_in_use(suspect)
    found = []
    for name in filter(theirs.__contains__, ours):
        gaps = [[_gap_of(name, a, b) for a in theirs[name]] for b in ours[name]]
        nearest = [min(each) for each in (*gaps, *zip(*gaps, strict=True))]
        if max(nearest):
            shown = (each[0] if len(each) == 1 else each for each in (theirs[name], ours[name]))
            found.append(Changed(name, next(shown), next(shown), max(nearest)))
    return found


def _values_in_use(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = defaultdict(list)
    for name, value in settings.items():
        if value not in (known := values[_GROUP.sub("", name)]):
            known.append(value)
    return values


def _gap_of(name: str, a: Any, b: Any) -> float:
    return max((each.gap for each in changed_settings({name: a}, {name: b}, False)), default=0.0)


def is_ratio_of(change: Changed, ratios: Sequence[float]) -> bool:
    """Whether the two scalars stand in one of these ratios, or its inverse."""
    if not (_is_number(change.reference) and _is_number(change.suspect) and change.reference):
        return False
    ratio = change.suspect / change.reference
    return any(abs(ratio / known - 1) < 1e-5 or abs(ratio * known - 1) < 1e-5 for known in ratios)


def _gap(name: str, a: Any, b: Any, dtypes_differ: bool) -> float | None:
    if a == b or (a != a and b != b) or _is_placeholder(a) or _is_placeholder(b):
        return None
    is_switch = name in _FORMULA_SWITCHES and isinstance(a, bool) and isinstance(b, bool)
    if is_switch or (isinstance(a, str) and isinstance(b, str)):
        return math.inf
    if not (_is_number(a) and _is_number(b)):
        return 0.0
    if isinstance(a, int) and isinstance(b, int) and name not in _ARITHMETIC:
        return 0.0
    if max(a, b) <= _MASK_FILL and name in ("value", "fill_value", "s", "other", "min", "self"):
        return None if max(a, b) < 6 * _MASK_FILL else 0.0
    if dtypes_differ and _is_type_constant(a) and _is_type_constant(b):
        return 0.0
    gap = abs(a - b) / max(abs(a), abs(b))
    return gap if gap == gap else math.inf


def _is_number(value: Any) -> bool:
    """One that arithmetic takes: an integer may lie beyond the range of floats."""
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    return isinstance(value, float) or (is_integer and abs(value) <= sys.float_info.max)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and ("tensor" in value or "object" in value)


def _is_type_constant(value: float) -> bool:
    """Such as finfo(dtype).eps, which differs whenever the types do."""
    return any(math.isclose(abs(value), constant, rel_tol=0.02) for constant in _TYPE_CONSTANTS)


def _distinct(a: Any, b: Any) -> tuple[str, str]:
    """Two values with as few digits as tell them apart."""
    if isinstance(a, float) and isinstance(b, float):
        for digits in range(4, 18):
            if f"{a:.{digits - 1}g}" != f"{b:.{digits - 1}g}":
                return f"{a:.{digits}g}", f"{b:.{digits}g}"
    return show(a), show(b)


def show(value: Any) -> str:
    if isinstance(value, dict) and len(value) == 1:
        ((kind, content),) = value.items()
        return str(content) if kind == "symbol" else f"{kind}({content})"
    if isinstance(value, list):
        return f"[{', '.join(map(show, value[:12]))}{', ...' * (len(value) > 12)}]"
    if is_hidden(value):
        return HIDDEN
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def module_changes(graphs: tuple[Graph, Graph], calls: tuple[int, int]) -> list[Changed]:
    """The attributes that differ between the modules of two calls."""
    modules = [graph.calls[call].module for graph, call in zip(graphs, calls, strict=True)]
    if NONE in modules:
        return []
    left, right = (g.step.tables.modules[m] for g, m in zip(graphs, modules, strict=True))
    changes = changed_settings(left.settings, right.settings, dtypes_differ=False)
    # MindSpore's momentum of 0.9 is PyTorch's 0.1 but for the last bit.
    return [each for each in changes if not 0 < each.gap < 1e-12]
