"""Detects a weight that the two runs' optimizers hold in groups with other settings."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from trainprobe.analysis.compare.align.updates import UpdatePair
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    calls_may_differ,
    detector,
)
from trainprobe.analysis.compare.detect.update_rules import and_others, optimizer_calls
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.arguments import changed_settings
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, WEIGHT, Update

_SETTING = re.compile(r"param_groups\[(\d+)\]\.(.+)")

Settings = dict[str, Any]
Recipe = frozenset[str]  # the operators of a weight's update, with their numbers


@detector(calls_may_differ)
def weight_in_another_group(trace: Trace) -> Iterator[Candidate]:
    """The groups' settings may all agree, while a norm's gain is among the weights that decay.

    A run does not list each group's weights. But an optimizer goes through its groups in order,
    and its calls on a weight carry that group's numbers."""
    by_spans: dict[tuple[range, range], list[UpdatePair]] = defaultdict(list)
    for each in () if trace.drift.updates_differ else trace.updates.pairs:
        by_spans[each.spans].append(each)
    for pairs in by_spans.values():
        calls = optimizer_calls(trace, pairs[0])
        ops = [graph.ops[call] for graph, call in zip(trace.graphs, calls, strict=True)]
        if ops[0].name != ops[1].name or any(op.kind != kinds.OPTIMIZER for op in ops):
            continue
        groups = [_groups(op.signature.arguments) for op in ops]
        if max(map(len, groups)) > 1 and (moved := list(_moved(trace, pairs, groups))):
            name, change = moved[0]
            reason = f"{name}{and_others(len(moved) - 1, '')} is in a group whose {change}"
            yield Candidate(Needs.A_LATER_DIFFERENCE, calls, Cause.SETTING, reason)


def _groups(arguments: Settings) -> list[Settings]:
    """Their numbers and switches. Neighbours that agree in those count as one."""
    found: dict[str, Settings] = defaultdict(dict)
    for name, value in arguments.items():
        if (match := _SETTING.fullmatch(name)) and isinstance(value, int | float):
            found[match[1]][match[2]] = value
    return [settings for settings, _ in groupby(found.values())]


def _moved(
    trace: Trace, pairs: list[UpdatePair], groups: list[list[Settings]]
) -> Iterator[tuple[str, str]]:
    """The weights' names, each with the setting that differs."""
    recipes = list(map(_recipes, trace.graphs, pairs[0].spans))
    known: list[dict[Recipe, Settings]] = []
    for own, settings in zip(recipes, groups, strict=True):
        in_order = [recipe for recipe, _ in groupby(own.values())]
        is_clear = len(in_order) == len(settings)
        known.append(dict(zip(in_order, settings, strict=True)) if is_clear else {})
    for side in 0, 1:  # with an empty group the order says nothing, but the other run may
        borrowed = {r: each for r, each in known[1 - side].items() if each in groups[side]}
        known[side] = known[side] or borrowed
    for pair in pairs:
        theirs = recipes[0].get((pair.theirs.module, pair.theirs.name))
        ours = recipes[1].get((pair.ours.module, pair.ours.name))
        if theirs != ours and theirs in known[0] and ours in known[1]:
            changes = changed_settings(known[0][theirs], known[1][ours], False)
            yield from [(pair.name, each.describe()) for each in changes if each.gap > FLOOR][:1]


def _recipes(graph: Graph, span: range) -> dict[tuple[int, str], Recipe]:
    """By weight, in the order in which they are written."""
    written = [
        (graph.producers[weight.value], each)
        for each in graph.step.updates
        if each.start == span.start and (weight := each.after.get(WEIGHT)) and weight.value != NONE
    ]
    in_order = sorted((each for each in written if each[0] in span), key=lambda each: each[0])
    return {(each.module, each.name): _recipe(graph, each) for _, each in in_order}


def _recipe(graph: Graph, update: Update) -> Recipe:
    found, waiting = set(), [update.after[WEIGHT].value]
    for value in waiting:
        if (call := graph.producers[value]) < update.start:
            continue
        if not (op := graph.ops[call]).is_copy:
            arguments = op.item_of[graph.calls[call].outputs.index(value)].arguments
            numbers = [each for each in arguments.values() if isinstance(each, int | float)]
            found.add(f"{op.name}{numbers}")
        waiting += [each for each in graph.parents(value) if each not in waiting]
    return frozenset(found)
