"""Joins decoded frames into tables and steps, and hides any text that they hold."""

from functools import partial

from trainprobe.schema.hidden import holds_hidden
from trainprobe.schema.records import NONE, StepPart, Tables
from trainprobe.schema.run import Step
from trainprobe.store.redaction import redact_part, redact_tables
from trainprobe.store.soundness import check_part, check_tables


def extend_tables(tables: Tables, more: Tables) -> None:
    check_tables(tables, more)
    more = redact_tables(more)
    tables.places += more.places
    tables.modules += more.modules
    tables.specs += more.specs
    tables.signatures += more.signatures
    tables.groups += more.groups


def extend_step(step: Step, part: StepPart) -> None:
    check_part(step, part)
    step.values += part.values
    step.calls += part.calls
    for value, fingerprint in part.fingerprints:
        step.values[value].fingerprint = fingerprint
    step.tensors.update((saved.value, saved) for saved in part.tensors)
    if part.notes or part.checks:
        part = redact_part(part, partial(_takes_hidden_text, step))
    step.notes += part.notes
    step.checks.update((check.call, check) for check in part.checks)
    step.transfers += part.transfers
    step.shares += part.shares
    step.replicas += part.replicas
    step.end = part.end


def _takes_hidden_text(step: Step, call: int) -> bool:
    return 0 <= call < len(step.calls) and holds_hidden(step.signature(call).arguments)


def share_fingerprints(step: Step) -> None:
    """Give each whole view the fingerprint of the value that it repeats."""
    for value in step.values:
        if value.same != NONE:
            value.fingerprint = step.values[value.same].fingerprint
