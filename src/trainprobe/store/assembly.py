"""Joins decoded frames, refusing any record that points outside what precedes it."""

from trainprobe.schema.records import NONE, StepPart, Tables
from trainprobe.schema.run import Step
from trainprobe.store.frames import DamageError

_MOST_RANKS = 1 << 22


def extend_tables(tables: Tables, more: Tables) -> None:
    callers = enumerate((place.caller for place in more.places), len(tables.places))
    parents = enumerate((module.parent for module in more.modules), len(tables.modules))
    if not all(NONE <= link < index for index, link in (*callers, *parents)):
        raise DamageError("a table refers to a later entry")
    if not _are_below([rank for group in more.groups for rank in group.ranks], _MOST_RANKS):
        raise DamageError("a group holds an impossible rank")
    tables.places += more.places
    tables.modules += more.modules
    tables.specs += more.specs
    tables.signatures += more.signatures
    tables.groups += more.groups


def extend_step(step: Step, part: StepPart) -> None:
    if not _is_sound(step, part):
        raise DamageError("a record refers to one that does not exist")
    step.values += part.values
    step.calls += part.calls
    for value, fingerprint in part.fingerprints:
        step.values[value].fingerprint = fingerprint
    step.tensors.update((saved.value, saved) for saved in part.tensors)
    step.notes += part.notes
    step.checks.update((check.call, check) for check in part.checks)
    step.transfers += part.transfers
    step.shares += part.shares
    step.replicas += part.replicas
    step.end = part.end


def share_fingerprints(step: Step) -> None:
    """Give each whole view the fingerprint of the value that it repeats."""
    for value in step.values:
        if value.same != NONE:
            value.fingerprint = step.values[value.same].fingerprint


def _is_sound(step: Step, part: StepPart) -> bool:
    tables = step.tables
    specs, modules, places = len(tables.specs), len(tables.modules), len(tables.places)
    signatures = tables.signatures
    for index, value in enumerate(part.values, len(step.values)):
        if not (0 <= value.spec < specs and NONE <= value.same < index):
            return False
        if value.sources and not 0 <= min(value.sources) <= max(value.sources) < index:
            return False
    used = [value for value, _ in part.fingerprints] + [saved.value for saved in part.tensors]
    for index, call in enumerate(part.calls, len(step.calls)):
        if not (
            0 <= call.signature < len(signatures)
            and NONE <= call.module < modules
            and NONE <= call.place < places
            and NONE <= call.scope < index
            and NONE <= call.forward < index
            and len(call.inputs) == len(signatures[call.signature].inputs)
            and len(call.outputs) == len(signatures[call.signature].outputs)
        ):
            return False
        used += call.inputs
        used += call.outputs
    used += [value for each in part.transfers for value in (*each.sent, *each.received)]
    used += [share.part for share in part.shares]
    calls = [each.call for kind in (part.checks, part.transfers, part.shares) for each in kind]
    groups = [each.group for each in part.transfers] + [group for _, group in part.replicas]
    return (
        _are_below(used, len(step.values) + len(part.values))
        and _are_below(calls + [c for c, _ in part.replicas], len(step.calls) + len(part.calls))
        and _are_below([*groups, *(part.end.peers if part.end else ())], len(tables.groups))
    )


def _are_below(indices: list[int], limit: int) -> bool:
    return not indices or 0 <= min(indices) <= max(indices) < limit
