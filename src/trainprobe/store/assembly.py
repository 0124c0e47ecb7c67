"""Joins decoded frames into tables and steps, and hides any text that they hold."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import numpy as np

from trainprobe.schema.columns import ColumnsBuilder
from trainprobe.schema.hidden import holds_hidden
from trainprobe.schema.records import NONE, Call, StepPart, Tables, Value
from trainprobe.schema.run import Step
from trainprobe.store.frames import DAMAGE
from trainprobe.store.redaction import redact_part, redact_tables
from trainprobe.store.row_soundness import check_rows
from trainprobe.store.soundness import (
    Limits,
    check_step,
    check_tables,
    checked_columns,
    drop_misfits,
)


def extend_tables(tables: Tables, more: Tables) -> None:
    check_tables(tables, more)
    more = redact_tables(more)
    tables.places += more.places
    tables.modules += more.modules
    tables.specs += more.specs
    tables.signatures += more.signatures
    tables.groups += more.groups


def assemble(step: Step, parts: Iterable[StepPart], limits: Limits, is_large: bool = False) -> str:
    """Fills an empty step with all that precedes any damage, and returns what that was.

    A step that `is_large` is held in columns alone, and its records are made on demand.
    """
    builder, damage, texts = ColumnsBuilder(), "", []
    limits.update()
    try:
        for part in parts:
            builder.add(checked_columns(part, builder, limits), part.fingerprints)
            if not is_large:
                step.calls += part.calls
                step.values += part.values
                for value, fingerprint in part.fingerprints:
                    step.values[value].fingerprint = fingerprint
            if part.notes or part.checks:
                texts.append(StepPart(notes=part.notes, checks=part.checks))
            step.tensors.update((saved.value, saved) for saved in part.tensors)
            step.transfers += part.transfers
            step.shares += part.shares
            step.replicas += part.replicas
            step.updates += part.updates
            check_rows(part, step, builder.calls)
            step.tokens += part.tokens
            step.rows += part.rows
            step.lockstep.update(part.lockstep)
            step.end = part.end
    except DAMAGE as error:
        damage = str(error)
    step.stored_columns = columns = builder.finish(compact=is_large)
    check_step(columns, step.shares)
    has_misfits = drop_misfits(columns, limits)
    if is_large:
        step.calls = cast("list[Call]", columns.calls())
        step.values = cast("list[Value]", columns.values())
    elif has_misfits:
        step.values = list(columns.values())
    else:
        for view in (step.values[each] for each in np.flatnonzero(columns.same != NONE).data):
            view.fingerprint = step.values[view.same].fingerprint
    for part in texts:
        part = redact_part(part, partial(_takes_hidden_text, step))
        step.notes += part.notes
        step.checks.update((check.call, check) for check in part.checks)
    return damage or "a fingerprint does not fit its tensor" * has_misfits


def _takes_hidden_text(step: Step, call: int) -> bool:
    return 0 <= call < len(step.calls) and holds_hidden(step.signature(call).arguments)
