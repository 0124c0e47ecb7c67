"""Hides the text in a run's records."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from trainprobe.schema.hidden import HIDDEN, holds_hidden
from trainprobe.schema.records import Kind, RunEnd, Signature, StepPart, Tables
from trainprobe.store.redaction.credentials import paired_name
from trainprobe.store.redaction.scalars import is_saved_in_full, redact_path, redact_scalars
from trainprobe.store.redaction.source import redact_line, redact_message

_NAMED_BY_PATH = (Kind.BOUNDARY_GRADIENT, Kind.SAVED_GRADIENT)
_EXCEPTION = re.compile(r"((?:^|raised )\w+: ).*", re.DOTALL)


def redact_tables(tables: Tables) -> Tables:
    return replace(
        tables,
        places=[replace(place, text=redact_line(place.text)) for place in tables.places],
        modules=[replace(each, settings=redact_scalars(each.settings)) for each in tables.modules],
        signatures=list(map(redact_signature, tables.signatures)),
    )


def redact_signature(signature: Signature) -> Signature:
    name, given = signature.name, signature.arguments
    operator = name if signature.kind == Kind.OPERATOR else ""
    root = name if signature.kind == Kind.SAVED else ""
    arguments, saved_text = {}, dict(signature.saved_text)
    for path, value in redact_scalars(given, operator).items():
        arguments[redact_path(path, root)] = value
        if root and _was_hidden(given[path], value):
            if is_saved_in_full(paired_name(path, given), given[path]):
                saved_text[redact_path(path, root)] = given[path]
    return replace(
        signature,
        name=redact_path(name) if signature.kind in _NAMED_BY_PATH else name,
        arguments=arguments,
        inputs=tuple([redact_path(path, root) for path in signature.inputs]),
        outputs=tuple(map(redact_path, signature.outputs)),
        saved_text=saved_text,
    )


def redact_part(part: StepPart, takes_hidden_text: Callable[[int], bool]) -> StepPart:
    """`takes_hidden_text` is asked of calls. Their exceptions may repeat that text in any form."""
    if not (part.notes or part.checks):
        return part

    def message(text: str, call: int) -> str:
        if takes_hidden_text(call):
            text = _EXCEPTION.sub(rf"\1{HIDDEN}", text)
        return redact_message(text)

    notes = [
        replace(note, text=message(note.text, note.call)) if note.topic == "error" else note
        for note in part.notes
    ]
    checks = [
        replace(each, reason=message(each.reason, each.call)) if ": " in each.reason else each
        for each in part.checks
    ]
    return replace(part, notes=notes, checks=checks)


def redact_end(end: RunEnd) -> RunEnd:
    return replace(end, problem=redact_message(end.problem))


def _was_hidden(given: Any, stored: Any) -> bool:
    return holds_hidden(stored) and not holds_hidden(given)
